//! Imports the programs in `tests/fixtures`, whole and damaged.

mod case;
mod damage;
mod fixtures;

use std::path::Path;

use case::Case;

fn fixture(name: &str) -> Case {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    Case::open(&fixtures.join(name))
}
