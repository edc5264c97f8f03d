use std::time::Duration;

use pteron_proto::v1 as pb;

use crate::EValue;
use crate::meta::all;
use crate::tensor::sizes;

/// What a call gave.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// Every output of the method, in order.
    pub outputs: Vec<EValue>,
    /// The version of the model that answered.
    pub version: u64,
    /// Where it ran.
    pub device: String,
    /// How long it waited on the server, including any load.
    pub queue_time: Duration,
    /// How long it ran.
    pub compute_time: Duration,
    /// How many calls shared its run, itself among them.
    pub batch_size: u32,
    /// Empty unless [`Module::with_profile`](crate::Module::with_profile) asked for it.
    pub profile: Vec<ProfileStep>,
}

/// One kernel launch of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProfileStep {
    /// The compiled operator, for people.
    pub operator: String,
    /// The part of the program that it came from, for people.
    pub origin: String,
    /// Of its result.
    pub shape: Vec<usize>,
    /// How long it took.
    pub time: Duration,
}

impl Reply {
    pub(crate) fn from_wire(wire: pb::ExecuteResponse) -> Option<Self> {
        let step = |wire: pb::ProfileStep| {
            Some(ProfileStep {
                operator: wire.operator,
                origin: wire.origin,
                shape: sizes(wire.shape)?,
                time: Duration::from_nanos(wire.nanos),
            })
        };
        let timing = wire.timing.unwrap_or_default();
        Some(Self {
            outputs: all(wire.outputs, EValue::from_wire)?,
            version: wire.model?.version?,
            device: wire.device,
            queue_time: Duration::from_nanos(timing.queue_nanos),
            compute_time: Duration::from_nanos(timing.compute_nanos),
            batch_size: timing.batch_size,
            profile: all(wire.profile, step)?,
        })
    }
}
