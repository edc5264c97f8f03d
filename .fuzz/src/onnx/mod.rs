//! Mutations that leave an ONNX file well formed, since few changes to its bytes get past the reader.

mod tree;

use std::sync::LazyLock;

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;

use self::tree::{Field, Kind, Value, decode, encode, leaves};

/// Joins would otherwise double the files until each run is slow.
const MAX_JOINED: usize = 4096;

static OPERATORS: LazyLock<Vec<String>> = LazyLock::new(pteron_onnx::operators);

/// Changes a few fields, and gives the input's new length.
///
/// One time in sixteen it leaves the input's bytes to libFuzzer.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut random = Rng::with_seed(seed.into());
    let Some(mut model) = decode(&data[..size]).filter(|_| random.u8(..16) > 0) else {
        return fuzzer_mutate(data, size, max_size);
    };
    for _ in 0..random.usize(1..=2) {
        match random.u8(..16) {
            0..3 => rearrange(&mut model, &mut random),
            3 | 4 => rewire(&mut model, &mut random),
            5 => replace_operator(&mut model, &mut random),
            6 => change_bytes(&mut model, &mut random),
            7..10 => change_element(&mut model, &mut random),
            _ => change_number(&mut model, &mut random),
        };
    }
    write(&model, &mut data[..max_size]).unwrap_or(size.min(max_size))
}

/// Writes both models as one, in which a node of the second reads a value of the first.
pub fn join(first: &[u8], second: &[u8], out: &mut [u8], seed: u32) -> Option<usize> {
    if first.len() + second.len() > MAX_JOINED {
        return None;
    }
    let mut random = Rng::with_seed(seed.into());
    let (mut first, mut second) = (decode(first)?, decode(second)?);
    let suffix = random.alphanumeric() as u8;
    let names = leaves(&mut second)
        .into_iter()
        .filter_map(Field::value_name);
    (names.filter(|name| !name.is_empty())).for_each(|name| name.push(suffix));

    let made = pick(&mut first, &mut random, |x| {
        (x.owner, x.tag) == (Kind::Node, 2)
    })?;
    let read = pick(&mut second, &mut random, |x| {
        (x.owner, x.tag) == (Kind::Node, 1)
    })?;
    read.value = made.value.clone();
    // A reader merges the two graphs, as protobuf does with any message that is given twice.
    write(&[first, second].concat(), out)
}

fn write(model: &[Field], out: &mut [u8]) -> Option<usize> {
    let file = encode(model);
    out.get_mut(..file.len())?.copy_from_slice(&file);
    Some(file.len())
}

fn pick<'a>(
    model: &'a mut [Field],
    random: &mut Rng,
    suits: impl Fn(&Field) -> bool,
) -> Option<&'a mut Field> {
    let mut fields = leaves(model);
    fields.retain(|field| suits(field));
    random.choice(fields)
}

/// Drops, repeats or moves a field of some message: an axis, an input, an attribute or a node.
fn rearrange(fields: &mut Vec<Field>, random: &mut Rng) -> Option<()> {
    let inner = fields.iter_mut().filter_map(|x| match &mut x.value {
        Value::Message(inner) => Some(inner),
        _ => None,
    });
    if let Some(inner) = random.choice(Vec::from_iter(inner))
        && (inner.first()).is_some_and(|x| matches!(x.owner, Kind::Graph) || random.u8(..4) > 0)
    {
        return rearrange(inner, random);
    }
    let (at, other) = (
        random.choice(0..fields.len())?,
        random.usize(..fields.len()),
    );
    match random.u8(..3) {
        0 => drop(fields.remove(at)),
        1 => fields.insert(at, fields[at].clone()),
        _ => fields.swap(at, other),
    }
    Some(())
}

fn rewire(model: &mut [Field], random: &mut Rng) -> Option<()> {
    let names = leaves(model).into_iter().filter_map(Field::value_name);
    let names = names.map(|name| name.clone()).chain([Vec::new()]);
    let name = random.choice(Vec::from_iter(names))?;
    pick(model, random, |x| (x.owner, x.tag) == (Kind::Node, 1))?.value = Value::Bytes(name);
    Some(())
}

fn replace_operator(model: &mut [Field], random: &mut Rng) -> Option<()> {
    let (_, name) = random.choice(&*OPERATORS)?.split_once("::")?;
    pick(model, random, |x| (x.owner, x.tag) == (Kind::Node, 4))?.value = Value::Bytes(name.into());
    Some(())
}

fn change_bytes(model: &mut [Field], random: &mut Rng) -> Option<()> {
    let field = pick(model, random, |x| matches!(x.value, Value::Bytes(_)))?;
    if let Value::Bytes(bytes) = &mut field.value {
        let (size, room) = (bytes.len(), bytes.len() + 8);
        bytes.resize(room, 0);
        let size = fuzzer_mutate(bytes, size, room);
        bytes.truncate(size);
    }
    Some(())
}

/// Small constants are sizes, axes, indices and scales.
fn change_element(model: &mut [Field], random: &mut Rng) -> Option<()> {
    let is_small = |x: &Field| matches!(&x.value, Value::Bytes(data) if data.len() <= 256);
    let is_data = |x: &Field| x.owner == Kind::Tensor && matches!(x.tag, 4 | 9) && is_small(x);
    let Some(Value::Bytes(data)) = pick(model, random, is_data).map(|x| &mut x.value) else {
        return change_number(model, random);
    };
    if data.len().is_multiple_of(8) && random.u8(..4) > 0 {
        let element = random.choice(data.as_chunks_mut().0)?;
        *element = integer(i64::from_le_bytes(*element), random)?.to_le_bytes();
    } else {
        *random.choice(data.as_chunks_mut().0)? = float(random)?.to_le_bytes();
    }
    Some(())
}

fn change_number(model: &mut [Field], random: &mut Rng) -> Option<()> {
    let is_number = |x: &Field| matches!(x.value, Value::Number(_) | Value::Float(_));
    // Neither the version of the format nor the kind of an attribute leads anywhere.
    let leads_on = |x: &Field| x.owner != Kind::Model && x.tag != 20;
    let field = pick(model, random, |x| is_number(x) && leads_on(x))?;
    let old = field.clone();
    let new = match (old.owner, old.tag, &old.value) {
        (Kind::TensorType, 1, _) | (Kind::Tensor, 2, _) => Value::Number(random.i64(1..=16)),
        (Kind::Opset, ..) => Value::Number(random.i64(1..30)),
        // The axis becomes dynamic.
        (Kind::Axis, ..) if random.bool() => Value::Number(-1),
        (_, _, &Value::Number(old)) => Value::Number(integer(old, random)?),
        _ => Value::Float(float(random)?),
    };
    field.value = new.clone();

    // Sizes and types that agreed must often go on agreeing, or the node is refused.
    if random.bool() {
        let same = leaves(model).into_iter().filter(|field| **field == old);
        same.for_each(|field| field.value = new.clone());
    }
    Some(())
}

fn integer(old: i64, random: &mut Rng) -> Option<i64> {
    Some(match random.u8(..8) {
        0 => random.choice([
            i64::MIN,
            i64::MAX,
            1 << 24,
            i32::MAX.into(),
            1 << 48,
            -1 << 48,
        ])?,
        1 => (1i64 << random.u32(..64)).wrapping_sub(random.i64(0..=1)),
        2 => 1 << random.u32(..=24),
        3 => 0,
        4 | 5 => random.i64(-2..=8),
        _ => old.wrapping_add(random.i64(-2..=2)),
    })
}

fn float(random: &mut Rng) -> Option<f32> {
    let magnitude = match random.bool() {
        true => random.choice([0.0, 0.5, 1.0, 1e-45, f32::MAX, f32::INFINITY, f32::NAN])?,
        false => 1.5f32.powi(random.i32(-60..=60)),
    };
    Some(if random.u8(..4) == 0 {
        -magnitude
    } else {
        magnitude
    })
}
