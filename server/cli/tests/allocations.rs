//! The ledger against what the CPU backend really allocates. The counts are the whole process's, so
//! this binary has one test.

#![cfg(target_os = "linux")]

use std::alloc::System;
use std::sync::Arc;
use std::time::Duration;

use pteron_devices::MemoryKind;
use pteron_graph::{
    Axis, Builder, Graph, MethodMeta, Program, Reading, Result, StateMeta, TensorMeta, ValueMeta,
};
use pteron_pool::{Engine, Pool, PoolOptions, Repository, Target, Terms};
use pteron_runtime::Registry;
use pteron_tensor::{DType, Tensor};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const WIDTH: usize = 1024;
const ROWS: usize = 2048;

/// Two linear layers with a wide result between them, and a state that counts its calls.
struct Layers {
    /// How many small steps take the layers' place, so that the plan is most of the model.
    steps: usize,
    meta: [MethodMeta; 1],
    weights: [Tensor; 2],
    state: [StateMeta; 1],
}

impl Layers {
    fn new(steps: usize) -> Self {
        let rows = ValueMeta::Tensor(TensorMeta {
            dtype: DType::F32,
            axes: vec![Axis::UpTo(ROWS), Axis::Fixed(256)],
            dim_order: vec![0, 1],
        });
        let weights =
            |shape: [usize; 2]| Tensor::from_vec(shape.into(), vec![0.5f32; shape[0] * shape[1]]);
        Self {
            steps,
            meta: [MethodMeta {
                name: "forward".into(),
                inputs: vec![rows.clone()],
                outputs: vec![rows],
                ..MethodMeta::default()
            }],
            weights: [weights([256, 4 * WIDTH]), weights([4 * WIDTH, 256])],
            state: [StateMeta {
                dtype: DType::F32,
                shape: vec![WIDTH, WIDTH],
                initial: None,
            }],
        }
    }
}

impl Program for Layers {
    fn methods(&self) -> &[MethodMeta] {
        &self.meta
    }

    fn import(&self, _: usize, examples: &[Vec<usize>], _: &[Reading]) -> Result<Graph> {
        let mut g = Builder::new();
        let mut x = g.input(
            DType::F32,
            &[Axis::UpTo(ROWS), Axis::Fixed(256)],
            &examples[0],
        )?;
        for _ in 0..self.steps / 2 {
            let shares = g.softmax(x, 1)?;
            x = g.add(x, shares)?;
        }
        for weights in self.weights.iter().filter(|_| self.steps == 0) {
            let weights = g.constant(weights.clone())?;
            x = g.matmul(x, weights)?;
        }
        let count = g.state(0, &self.state[0])?;
        let count = g.add(count, 1.0)?;
        g.store(0, &self.state[0], count)?;
        Ok(g.finish(&[x]))
    }

    fn state(&self) -> &[StateMeta] {
        &self.state
    }

    fn size_in_bytes(&self) -> usize {
        self.weights
            .iter()
            .map(|weights| weights.bytes().len())
            .sum()
    }
}

fn heap() -> i64 {
    let stats = HEAP.stats();
    stats.bytes_allocated as i64 - stats.bytes_deallocated as i64
}

/// All private writable memory. It sees the arenas and state that the backend maps for itself.
fn address_space() -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmData:"));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<i64>()
        .unwrap()
        << 10
}

fn leased(pool: &Pool, kinds: &[MemoryKind]) -> i64 {
    let usage = pool.devices()[0].usage;
    kinds.iter().map(|&kind| usage.of(kind).get() as i64).sum()
}

#[track_caller]
fn assert_within_a_tenth(what: &str, leased: i64, real: i64) {
    println!("{what}: {leased} bytes leased, {real} allocated");
    assert!(
        leased > 0 && (leased - real).abs() * 10 <= real,
        "{what}: {leased} for {real}"
    );
}

const TARGET: Target = Target {
    model: "m",
    version: None,
    device: None,
};

/// The file's length is the number of small steps.
async fn open(file: &'static [u8]) -> Pool {
    let engine = Engine {
        parse: |file, _| Ok(Arc::new(Layers::new(file.len()))),
        external_files: |_| unreachable!(),
        parse_onnx: |_, _, _| unreachable!(),
        operators: Vec::new(),
        delegates: Vec::new(),
        registry: Registry::new([pteron_cpu::BACKEND]),
        release_freed_memory: || {},
    };
    let options = PoolOptions {
        threads: 1,
        warm_up: false,
        ..PoolOptions::default()
    };
    let repository = Repository::embedded("m", file, "");
    Pool::open(repository, engine, options).await.unwrap()
}

async fn check_plans() {
    let pool = open(&[0; 1000]).await;
    let empty = heap();
    pool.load(TARGET).await.unwrap();
    let on_heap = || leased(&pool, &[MemoryKind::Weights, MemoryKind::Cache]);
    assert_within_a_tenth("a long plan", on_heap(), heap() - empty);

    for rows in 1..=40 {
        let input = Tensor::from_vec(vec![rows, 256], vec![1f32; rows * 256]);
        let mut request = pool.begin(TARGET, Terms::default()).await.unwrap();
        request.execute(vec![input.into()]).await.unwrap();
    }
    assert_within_a_tenth("its bindings", on_heap(), heap() - empty);
}

async fn check_tensors() {
    use MemoryKind::*;

    let pool = open(b"").await;
    let input = Tensor::from_vec(vec![ROWS, 256], vec![1f32; ROWS * 256]);

    let empty = heap();
    pool.load(TARGET).await.unwrap();
    assert_within_a_tenth(
        "a loaded model",
        leased(&pool, &MemoryKind::ALL),
        heap() - empty,
    );

    let (before, mut sessions) = (address_space(), Vec::new());
    for _ in 0..8 {
        sessions.push(
            pool.open_session(TARGET, &Default::default())
                .await
                .unwrap(),
        );
    }
    let state = address_space() - before;
    assert_within_a_tenth("eight sessions", leased(&pool, &[State]), state);

    let (before, heap_before) = (address_space(), heap());
    let mut request = pool
        .begin_in_session(&sessions[0], Terms::default())
        .await
        .unwrap();
    let reply = request.execute(vec![input.clone().into()]).await.unwrap();
    request.succeed();
    assert_within_a_tenth(
        "the outputs",
        leased(&pool, &[Outputs]),
        heap() - heap_before,
    );
    drop(reply);
    let arena = address_space() - before;
    assert_within_a_tenth("an arena", leased(&pool, &[Arena]), arena);
    assert_within_a_tenth(
        "everything",
        leased(&pool, &MemoryKind::ALL),
        heap() - empty + state + arena,
    );

    drop(sessions);
    pool.unload("m", None).await.unwrap();
    assert_eq!(leased(&pool, &MemoryKind::ALL), leased(&pool, &[Arena]));
    assert!(heap() - empty < 64 << 10, "{}", heap() - empty);
}

#[test]
fn the_ledger_is_within_a_tenth_of_what_is_allocated() {
    // A thread that came or went would move the address space by its stack.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .max_blocking_threads(1)
        .thread_keep_alive(Duration::from_secs(3600));
    let runtime = runtime.enable_time().build().unwrap();
    runtime.block_on(check_tensors());
    runtime.block_on(check_plans());
}
