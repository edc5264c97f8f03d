use std::collections::BTreeMap;
use std::num::NonZero;

use serde::Deserialize;

/// Which of a model's versions are served.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected versions such as [1, 3] or { latest = 2 }"
)]
pub(crate) enum VersionPolicy {
    #[default]
    #[serde(skip)]
    All,
    Listed(Vec<u64>),
    Latest {
        latest: NonZero<usize>,
    },
}

impl VersionPolicy {
    pub(crate) fn select<T>(&self, versions: &mut BTreeMap<u64, T>) {
        match self {
            Self::All => {}
            Self::Listed(listed) => versions.retain(|version, _| listed.contains(version)),
            Self::Latest { latest } => {
                while versions.len() > latest.get() {
                    versions.pop_first();
                }
            }
        }
    }
}
