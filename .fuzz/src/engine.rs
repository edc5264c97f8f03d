//! The way from a program to an answer: import, compile, and run under a small memory cap.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use pteron_devices::{Account, ByteCount};
use pteron_graph::{Axis, MethodMeta, Program, ValueMeta};
use pteron_runtime::{Device, DeviceOptions, LoadOptions, Prepared};
use pteron_tensor::{EValue, Scalar, Tensor, element_count};

use crate::unless_refused;

/// `.fuzz/run` lets the process allocate a few times this at once, and no more.
const CAP: usize = 8 << 20;

/// A call is cancelled after this, as a client's deadline would have it.
const DEADLINE: Duration = Duration::from_millis(200);

static CPU: LazyLock<Arc<dyn Device>> =
    LazyLock::new(|| (pteron_cpu::BACKEND.open)(DeviceOptions::with_threads(1)).unwrap());

/// Loads a program and calls it. All memory must then have been given back.
pub fn load_and_call(program: Arc<dyn Program>) {
    let account = Account::standalone(CAP.into());
    run(program, &account);
    assert_eq!(account.used(), ByteCount::from(0), "a lease was leaked");
}

fn run(program: Arc<dyn Program>, account: &Account) -> Option<()> {
    let model = unless_refused(CPU.load(program, account.clone(), &LoadOptions::default()))?;
    let mut lane = unless_refused(CPU.open_lane(account.clone()))?;
    let mut state = unless_refused(model.open_state())?;

    for (method, meta) in model.methods().iter().enumerate().take(4) {
        for inputs in [model.warm_up_inputs(method), at_bounds(meta)]
            .iter()
            .flatten()
        {
            let call = model.prepare(method, inputs).and_then(|call| match call {
                Prepared::Ready(call) => Ok(call),
                Prepared::NeedsPlan => model.specialize(method, inputs),
            });
            let start = Instant::now();
            let cancelled = || start.elapsed() > DEADLINE;
            unless_refused(call.and_then(|call| lane.run(call, Some(&mut *state), &cancelled)));
            if !state.is_intact() {
                return None;
            }
        }
    }
    Some(())
}

/// The largest inputs, filled with small numbers that can serve as indices, counts and masks.
fn at_bounds(meta: &MethodMeta) -> Option<Vec<EValue>> {
    let mut room = CAP / 8;
    let size = |&axis: &Axis| if axis == Axis::ANY { 5 } else { axis.bound() };
    let input = |input: &ValueMeta| match input {
        ValueMeta::Tensor(tensor) => {
            let shape: Vec<_> = tensor.axes.iter().map(size).collect();
            let count = element_count(&shape)?;
            room = room.checked_sub(count)?;
            let elements = (1..=count as i64).map(|position| Scalar::Int(position % 3));
            Some(Tensor::from_scalars(tensor.dtype, shape, elements).into())
        }
        ValueMeta::Fixed(value) => Some(value.clone()),
        ValueMeta::Scalar(_) => None,
    };
    meta.inputs.iter().map(input).collect()
}
