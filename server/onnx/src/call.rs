//! A node as its lowering sees it: inputs that are graph values, and attributes by name.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use pteron_aten::fragments::wrap_axis;
use pteron_graph::{Builder, Dim, Error, Result, Value};
use pteron_tensor::{DType, Scalar, Tensor};

use crate::contents::{Contents, NO_LIMIT};
use crate::format::{Attribute, Graph, Node, element_type};

/// What a name in an ONNX graph stands for.
#[derive(Clone)]
pub(crate) enum Item {
    /// An input or an output that is left out.
    Absent,
    Tensor(Value),
    /// Its length is the same in all calls that a graph serves.
    Sequence(Rc<[Value]>),
}

impl Item {
    pub(crate) fn tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(x) => Ok(*x),
            Self::Absent => Err(Error::malformed("a tensor is missing")),
            Self::Sequence(_) => Err(Error::malformed("expected a tensor, but got a sequence")),
        }
    }
}

/// It notes what the lowering looks at. Anything else that the node has is then refused, since to
/// pass over it could give a wrong answer.
pub(crate) struct Call<'a> {
    node: &'a Node,
    inputs: Vec<(Item, Cell<bool>)>,
    attributes: Vec<(&'a str, &'a Attribute, Cell<bool>)>,
    pub(crate) contents: &'a RefCell<Contents>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(
        node: &'a Node,
        inputs: Vec<Item>,
        attributes: Vec<(&'a str, &'a Attribute)>,
        contents: &'a RefCell<Contents>,
    ) -> Self {
        let attributes = attributes.into_iter();
        Self {
            node,
            inputs: inputs.into_iter().map(|x| (x, Cell::new(false))).collect(),
            attributes: attributes.map(|(k, v)| (k, v, Cell::new(false))).collect(),
            contents,
        }
    }

    pub(crate) fn check_all_was_read(&self) -> Result<()> {
        let mut inputs = self.inputs.iter();
        let input = inputs.position(|(x, read)| !read.get() && !matches!(x, Item::Absent));
        let attribute = self.attributes.iter().find(|(.., read)| !read.get());
        let what = match (input, attribute) {
            (Some(position), _) => format!("input {position}"),
            (_, Some((name, ..))) => format!("the attribute {name:?}"),
            _ => return Ok(()),
        };
        Err(Error::unsupported(format!("{what} is not supported")))
    }

    /// The opset of the node's domain.
    pub(crate) fn version(&self) -> i64 {
        self.node.version
    }

    pub(crate) fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    pub(crate) fn wants(&self, output: usize) -> bool {
        (self.node.outputs.get(output)).is_some_and(|name| !name.is_empty())
    }

    pub(crate) fn item(&self, position: usize) -> Item {
        self.inputs.get(position).map_or(Item::Absent, |(x, read)| {
            read.set(true);
            x.clone()
        })
    }

    /// The positions of the inputs from `first` on.
    pub(crate) fn positions_from(&self, first: usize) -> Range<usize> {
        first..self.inputs.len()
    }

    pub(crate) fn input(&self, position: usize) -> Result<Value> {
        let tensor = self.item(position).tensor();
        tensor.map_err(|error| error.at(format_args!("input {position}")))
    }

    pub(crate) fn optional(&self, position: usize) -> Result<Option<Value>> {
        let is_given = !matches!(self.item(position), Item::Absent);
        is_given.then(|| self.input(position)).transpose()
    }

    /// The first `N` inputs.
    pub(crate) fn inputs<const N: usize>(&self) -> Result<[Value; N]> {
        let mut inputs = [self.input(0)?; N];
        for (position, input) in inputs.iter_mut().enumerate() {
            *input = self.input(position)?;
        }
        Ok(inputs)
    }

    /// All inputs, of which there is at least one.
    pub(crate) fn variadic(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1))
            .map(|i| self.input(i))
            .collect()
    }

    pub(crate) fn sizes_of(&self, g: &mut Builder, x: Value) -> Result<Vec<Dim>> {
        self.contents
            .borrow_mut()
            .sizes(g, x, |g, x, _| g.read(x, 1))
    }

    /// [`Call::sizes_of`] for limits, among which the extremes of `I64` mean that there is none.
    pub(crate) fn limits_of(&self, g: &mut Builder, x: Value) -> Result<Vec<Dim>> {
        self.contents.borrow_mut().sizes(g, x, |g, x, _| {
            let x = g.cast(x, DType::I64)?;
            let x = g.clamp(x, -NO_LIMIT, NO_LIMIT)?;
            g.read(x, 1)
        })
    }

    /// An input of one integer, as a dimension.
    pub(crate) fn size(&self, g: &mut Builder, position: usize) -> Result<Dim> {
        let x = g.reshape(self.input(position)?, &[])?;
        Ok(self.sizes_of(g, x)?.remove(0))
    }

    /// A list that is an attribute in earlier opsets, and an input in later ones.
    pub(crate) fn sizes(
        &self,
        g: &mut Builder,
        position: usize,
        name: &str,
    ) -> Result<Option<Vec<Dim>>> {
        if let Some(list) = self.get::<&[i64]>(name)? {
            return Ok(Some(list.iter().copied().map(Dim::new).collect()));
        }
        let input = self.optional(position)?;
        input.map(|x| self.sizes_of(g, x)).transpose()
    }

    /// [`Call::sizes`] that the graph's structure depends on. Each other list takes another graph.
    pub(crate) fn constants(
        &self,
        g: &mut Builder,
        position: usize,
        name: &str,
    ) -> Result<Option<Vec<i64>>> {
        if let Some(list) = self.get::<&[i64]>(name)? {
            return Ok(Some(list.to_vec()));
        }
        let Some(x) = self.optional(position)? else {
            return Ok(None);
        };
        let read = |g: &mut Builder, x, position: usize| g.read(x, position as i64);
        let sizes = self.contents.borrow_mut().sizes(g, x, read)?;
        Ok(Some(sizes.iter().map(|size| g.pin(size)).collect()))
    }

    /// The one element of `x`, if it is the same in every call.
    pub(crate) fn number(&self, g: &mut Builder, x: Value) -> Option<Scalar> {
        match self.contents.borrow_mut().numbers(g, x)?[..] {
            [number] => Some(number),
            _ => None,
        }
    }

    pub(crate) fn get<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        let Some((_, value, read)) = self.attributes.iter().find(|(key, ..)| *key == name) else {
            return Ok(None);
        };
        read.set(true);
        let wrong = || Error::malformed(format!("the attribute {name} is not {}", T::KIND));
        T::from_attribute(value).map(Some).ok_or_else(wrong)
    }

    pub(crate) fn required<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        (self.get(name)?).ok_or_else(|| missing(name))
    }

    pub(crate) fn or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub(crate) fn int(&self, name: &str, default: i64) -> Result<i64> {
        self.or(name, default)
    }

    pub(crate) fn float(&self, name: &str, default: f32) -> Result<f64> {
        self.or(name, default.into())
    }

    /// An attribute that is off by default.
    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        self.or(name, false)
    }

    /// What the word in an attribute means. The first is the default.
    pub(crate) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let word: &str = self.get(name)?.unwrap_or(choices[0].0);
        let found = choices.iter().find(|(known, _)| *known == word);
        found.map(|&(_, meaning)| meaning).ok_or_else(|| {
            Error::unsupported(format!("{word:?} is not supported as the attribute {name}"))
        })
    }

    /// Refuses an attribute that is not at its default.
    pub(crate) fn only(&self, name: &str, default: i64) -> Result<()> {
        match self.int(name, default)? {
            given if given == default => Ok(()),
            given => Err(Error::unsupported(format!(
                "{name}={given} is not supported"
            ))),
        }
    }

    /// Accepts attributes that don't change the answer.
    pub(crate) fn ignore(&self, names: &[&str]) {
        let named = self
            .attributes
            .iter()
            .filter(|(key, ..)| names.contains(key));
        named.for_each(|(.., read)| read.set(true));
    }

    /// The axis of `x` that the attribute `axis` names.
    pub(crate) fn axis(&self, g: &Builder, x: Value, default: i64) -> Result<usize> {
        axis_of(g, x, self.int("axis", default)?)
    }
}

pub(crate) fn missing(name: &str) -> Error {
    Error::malformed(format!("{name} is missing"))
}

/// A negative axis counts from the end.
pub(crate) fn axis_of(g: &Builder, x: Value, axis: i64) -> Result<usize> {
    let axis = wrap_axis(axis, g.rank(x))?;
    g.dim(x, axis).map(|_| axis)
}

/// Distinct axes among `rank`.
pub(crate) fn axes_among(rank: usize, given: &[i64]) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &axis in given {
        match wrap_axis(axis, rank)? {
            axis if axis < rank && !axes.contains(&axis) => axes.push(axis),
            _ => {
                return Err(Error::invalid(format!(
                    "axis {axis} is out of range, or named twice"
                )));
            }
        }
    }
    Ok(axes)
}

/// A list as a vector that shares its memory.
pub(crate) struct Floats(pub(crate) Tensor);
pub(crate) struct Ints(pub(crate) Tensor);

pub(crate) trait FromAttribute<'a>: Sized {
    const KIND: &'static str;

    fn from_attribute(attribute: &'a Attribute) -> Option<Self>;
}

macro_rules! from_attribute {
    ($($ty:ty, $kind:literal: $variant:ident($x:ident) => $value:expr;)*) => {$(
        impl<'a> FromAttribute<'a> for $ty {
            const KIND: &'static str = $kind;

            fn from_attribute(attribute: &'a Attribute) -> Option<Self> {
                match attribute {
                    Attribute::$variant($x) => $value,
                    _ => None,
                }
            }
        }
    )*};
}

/// Counts and steps are kept so small that no arithmetic on them overflows.
fn count(x: &i64) -> Option<usize> {
    (0..=1 << 24).contains(x).then_some(*x as usize)
}

from_attribute! {
    i64, "an int": Int(x) => Some(*x);
    bool, "an int": Int(x) => Some(*x != 0);
    usize, "an int from 0 to 2^24": Int(x) => count(x);
    DType, "a supported element type": Int(x) => element_type(*x).ok();
    f64, "a float": Float(x) => Some((*x).into());
    &'a str, "a string": Text(x) => Some(x);
    &'a Tensor, "a tensor": Tensor(x) => Some(x);
    &'a Graph, "a graph": Graph(x) => Some(x);
    &'a [i64], "a list of ints": Ints(x) => x.elements();
    Ints, "a list of ints": Ints(x) => Some(Self(x.clone()));
    Vec<usize>, "a list of ints from 0 to 2^24": Ints(x) => x.elements()?.iter().map(count).collect();
    &'a [f32], "a list of floats": Floats(x) => x.elements();
    Floats, "a list of floats": Floats(x) => Some(Self(x.clone()));
    &'a [String], "a list of strings": Texts(x) => Some(x);
}
