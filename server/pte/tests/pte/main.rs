//! Imports the programs in `tests/fixtures` and `tests/effects`, whole and damaged.

mod case;
mod damage;
mod effects;
mod fixtures;
mod manual;
mod refusals;
mod session;
mod writer;

use std::path::Path;

use case::Case;

fn fixture(name: &str) -> Case {
    case("fixtures", name)
}

fn effect(name: &str) -> Case {
    case("effects", name)
}

fn case(folder: &str, name: &str) -> Case {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests");
    Case::open(&tests.join(folder).join(name))
}
