//! The elements of small tensors, as far as constants and the inputs' shapes decide them.
//!
//! ONNX computes shapes with tensors. This evaluates the graph nodes of that arithmetic on dimensions,
//! so it knows no ONNX operator. What it can't decide is read from the tensor in each call.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use pteron_graph::{
    BinaryOp, Builder, Condition, Dim, Error, Op, Reduction, Result, Term, UnaryOp, Value,
    reference,
};
use pteron_tensor::{DType, Scalar, Tensor, element_count};

/// The most elements of a tensor that is followed: two for each axis.
const SMALL: usize = 32;

/// The elements that one import may remember. Past that, tensors are left to be computed.
const MAX_REMEMBERED: usize = 1 << 20;

/// The most elements of a list of sizes.
const MAX_LIST: usize = 4096;

/// The greatest size that can be read from a tensor. As a limit, it stands for any greater one.
pub(crate) const NO_LIMIT: i64 = 1 << 48;

/// `F32` holds each whole number up to this one.
const EXACT: i64 = 1 << 24;

#[derive(Clone, PartialEq)]
enum Element {
    Unknown,
    Number(Scalar),
    /// A dimension over a positive number, which is 1 unless the tensor holds floats.
    Ratio(Dim, i64),
}

impl Element {
    fn whole(dim: Dim) -> Self {
        match dim.as_const() {
            Some(number) => Self::Number(number.into()),
            None => Self::Ratio(dim, 1),
        }
    }

    fn number(&self) -> Option<Scalar> {
        match self {
            Self::Number(number) => Some(*number),
            _ => None,
        }
    }

    fn ratio(&self) -> Option<(Dim, i64)> {
        match *self {
            Self::Unknown => None,
            Self::Ratio(ref dim, divisor) => Some((dim.clone(), divisor)),
            Self::Number(Scalar::Float(x)) => {
                let mut divisors = (0..8).map(|power| 1 << power);
                let divisor = divisors.find(|&divisor| (x * divisor as f64).fract() == 0.0)?;
                (x.abs() <= EXACT as f64).then(|| (Dim::new((x * divisor as f64) as i64), divisor))
            }
            Self::Number(number) => Some((number.to_i64().into(), 1)),
        }
    }
}

type Elements = Rc<[Element]>;

#[derive(Default)]
pub(crate) struct Contents {
    /// What holds in every call that the graph serves so far.
    certain: HashMap<Value, Elements>,
    /// What holds under guards that were added for it. Those bind only the current branch.
    guarded: HashMap<Value, Elements>,
    remembered: usize,
}

impl Contents {
    /// Forgets what only the guards of a branch have made true.
    pub(crate) fn leave_branch(&mut self) {
        self.guarded.clear();
    }

    /// A vector of dimensions.
    pub(crate) fn vector(&mut self, g: &mut Builder, dims: &[Dim]) -> Result<Value> {
        let numbers: Option<Vec<_>> = dims.iter().map(Dim::as_const).collect();
        if let Some(numbers) = numbers {
            return g.constant(Tensor::from_vec(vec![dims.len()], numbers));
        }
        let mut parts = Vec::new();
        for dim in dims {
            let size = g.size(dim)?;
            parts.push(g.unsqueeze(size, 0)?);
        }
        let vector = g.concat(&parts, 0)?;
        // A size that was read is its tensor again, which does not show the symbol.
        if dims.len() > 1 {
            let elements = dims.iter().cloned().map(Element::whole);
            self.certain.insert(vector, elements.collect());
        }
        Ok(vector)
    }

    /// `x`, or the constant or the size that it is sure to equal.
    pub(crate) fn simplest(&mut self, g: &mut Builder, x: Value) -> Result<Value> {
        let is_given = matches!(g.graph()[x].op, Op::Const(_) | Op::Input(_));
        let Some(shape) = small_shape(g, x).filter(|_| !is_given) else {
            return Ok(x);
        };
        let (elements, dtype) = (self.evaluate(g, x, false), g.dtype(x));
        let numbers: Option<Vec<_>> = elements.iter().map(Element::number).collect();
        match (numbers, &elements[..]) {
            // The passes look for one number under a broadcast.
            (Some(numbers), _) if numbers.len() == 1 || !dtype.is_float() => {
                g.constant(Tensor::from_scalars(dtype, shape, numbers))
            }
            (_, [Element::Ratio(dim, 1)]) if dtype == DType::I64 && !g.is_read(dim) => {
                let size = g.size(dim)?;
                g.reshape_unchecked(size, &g.shape(x))
            }
            _ => Ok(x),
        }
    }

    /// The elements of `x`, if they are the same in every call.
    pub(crate) fn numbers(&mut self, g: &mut Builder, x: Value) -> Option<Vec<Scalar>> {
        small_shape(g, x)?;
        let elements = self.evaluate(g, x, false);
        elements.iter().map(Element::number).collect()
    }

    /// The one element of `x` as a condition, if the shapes decide it.
    pub(crate) fn decide(&mut self, g: &mut Builder, x: Value) -> Option<bool> {
        small_shape(g, x)?;
        match &self.evaluate(g, x, true)[..] {
            [element] => element.number().map(Scalar::to_bool),
            _ => None,
        }
    }

    /// The integers of `x` as dimensions. `read` gets each that only a call can show, with its position.
    pub(crate) fn sizes(
        &mut self,
        g: &mut Builder,
        x: Value,
        read: impl Fn(&mut Builder, Value, usize) -> Result<Dim>,
    ) -> Result<Vec<Dim>> {
        let count = g.count(&g.shape(x))?;
        let count = g.pin(&count) as usize;
        if g.dtype(x).is_float() || count > MAX_LIST {
            let message = format!("a list of sizes must hold up to {MAX_LIST} integers");
            return Err(Error::invalid(message));
        }
        let elements = match &g.graph()[x].op {
            Op::Const(constant) => constant.0.scalars().map(Element::Number).collect(),
            _ if small_shape(g, x).is_some() => self.evaluate(g, x, true),
            _ => vec![Element::Unknown; count].into(),
        };

        let size = |(position, element): (usize, &Element)| match element.ratio() {
            Some((dim, _)) => g.checked(&dim),
            None => {
                let list = g.reshape(x, &[count.into()])?;
                let element = g.slice(list, 0, position, 1, 1)?;
                read(g, element, position)
            }
        };
        elements.iter().enumerate().map(size).collect()
    }

    /// `x` must be small. With `may_guard`, a comparison that the ranges leave open adds a guard.
    fn evaluate(&mut self, g: &mut Builder, x: Value, may_guard: bool) -> Elements {
        let (mut pending, mut needed) = (vec![x], BTreeSet::new());
        while let Some(x) = pending.pop() {
            if self.known(x, may_guard).is_none() && needed.insert(x) && self.is_followed(g, x) {
                pending.extend(&g.graph()[x].inputs);
            }
        }

        let mut last = self.known(x, may_guard);
        for x in needed {
            let inputs = g.graph()[x]
                .inputs
                .iter()
                .map(|&x| self.known(x, may_guard));
            let inputs: Option<Vec<_>> = inputs.collect();
            let inputs = inputs.filter(|_| self.is_followed(g, x));
            let count = small_shape(g, x).map_or(0, |shape| shape.iter().product());
            let found = inputs.and_then(|inputs| Evaluator { g, may_guard }.node(x, &inputs));
            let elements: Elements = found.unwrap_or(vec![Element::Unknown; count]).into();

            self.remembered += count;
            let memo = if may_guard {
                &mut self.guarded
            } else {
                &mut self.certain
            };
            memo.insert(x, elements.clone());
            last = Some(elements);
        }
        last.unwrap_or_default()
    }

    fn known(&self, x: Value, may_guard: bool) -> Option<Elements> {
        let certain = self.certain.get(&x);
        let certain = certain.filter(|all| !may_guard || !all.contains(&Element::Unknown));
        certain
            .or(self.guarded.get(&x).filter(|_| may_guard))
            .cloned()
    }

    fn is_followed(&self, g: &Builder, x: Value) -> bool {
        use Op::*;
        let node = &g.graph()[x];
        let is_arithmetic = node.op.is_view()
            || matches!(
                node.op,
                Const(_) | Size(_) | Iota | Concat { .. } | Gather { .. }
            )
            || matches!(node.op, Map(_) | Reduce { .. });
        (is_arithmetic && self.remembered < MAX_REMEMBERED)
            && node.inputs.iter().all(|&x| small_shape(g, x).is_some())
    }
}

fn small_shape(g: &Builder, x: Value) -> Option<Vec<usize>> {
    let size = |dim: &Dim| {
        dim.as_const()?
            .try_into()
            .ok()
            .filter(|&size| size <= SMALL)
    };
    let shape: Option<Vec<_>> = g.shape(x).iter().map(size).collect();
    shape.filter(|shape| element_count(shape).is_some_and(|count| count <= SMALL))
}

struct Evaluator<'a> {
    g: &'a mut Builder,
    may_guard: bool,
}

impl Evaluator<'_> {
    fn node(&mut self, x: Value, inputs: &[Elements]) -> Option<Vec<Element>> {
        let (node, shape) = (self.g.graph()[x].clone(), small_shape(self.g, x)?);
        let (dtype, count) = (node.ty.dtype, shape.iter().product());
        let stored = |g: &Builder, position: usize| {
            let (x, numbers) = (node.inputs[position], inputs[position].iter());
            let numbers: Option<Vec<_>> = numbers.map(Element::number).collect();
            Some(Tensor::from_scalars(
                g.dtype(x),
                small_shape(g, x)?,
                numbers?,
            ))
        };

        match &node.op {
            Op::Size(dim) => return Some(vec![Element::whole(self.g.checked(dim).ok()?)]),
            Op::Slice { start, .. } if start.as_const().is_none() => return None,
            _ => {}
        }
        let constants: Option<Vec<_>> = (0..inputs.len()).map(|i| stored(self.g, i)).collect();
        if let Some(constants) = constants {
            let result = reference::apply(&node.op, &constants, dtype, &shape, &[]).ok()?;
            return Some(result.scalars().map(Element::Number).collect());
        }

        match &node.op {
            Op::Map(formula) => {
                let (term, from) = (formula.as_single()?, self.g.dtype(*node.inputs.last()?));
                let element = |position: usize| {
                    let operands: Vec<_> = inputs.iter().map(|x| &x[position]).collect();
                    (self.term(term, &operands, from, dtype)).unwrap_or(Element::Unknown)
                };
                Some((0..count).map(element).collect())
            }
            Op::Reduce { reduction, .. } if count == 1 && *reduction != Reduction::Max => {
                let (first, rest) = inputs[0].split_first()?;
                let op = reduction.operator();
                let total = |a: Element, b| self.binary(op, &a, b, dtype, dtype);
                Some(vec![rest.iter().try_fold(first.clone(), total)?])
            }
            Op::Reduce { .. } => None,
            // The operator moves the elements' positions, and the elements follow those.
            op => {
                let (mut all, mut operands) = (Vec::new(), Vec::new());
                for (position, elements) in inputs.iter().enumerate() {
                    let places = (all.len() as i64..).take(elements.len()).collect();
                    all.extend(elements.iter());
                    operands.push(match op {
                        Op::Gather { .. } if position > 0 => stored(self.g, position)?,
                        _ => Tensor::from_vec(small_shape(self.g, node.inputs[position])?, places),
                    });
                }
                let moved = reference::apply(op, &operands, DType::I64, &shape, &[]).ok()?;
                let element = |place: Scalar| all[place.to_i64() as usize].clone();
                Some(moved.scalars().map(element).collect())
            }
        }
    }

    /// `from` is the type of the last operand.
    fn term(&mut self, term: Term, x: &[&Element], from: DType, to: DType) -> Option<Element> {
        match (term, x) {
            (Term::Select(..), [c, a, b]) => {
                Some(Element::clone(if c.number()?.to_bool() { a } else { b }))
            }
            (Term::Binary(op, ..), [a, b]) => self.binary(op, a, b, from, to),
            (Term::Cast(_), [Element::Number(x)]) => {
                Some(Element::Number(reference::cast(*x, from, to)))
            }
            (Term::Unary(op, _), [Element::Number(x)]) => {
                Some(Element::Number(reference::unary(op, to, *x).cast(to)))
            }
            (Term::Cast(_), [Element::Ratio(dim, _)]) if to == DType::Bool => {
                Some(Element::Number(self.decide(Condition::ne(dim, 0))?.into()))
            }
            (Term::Cast(_), [Element::Ratio(dim, divisor)]) if to.is_integer() => {
                let truncates = *divisor == 1 || self.assume(Condition::ge(dim, 0));
                self.fit(dim.floor_div(*divisor), 1, to)
                    .filter(|_| truncates)
            }
            (Term::Cast(_), [Element::Ratio(dim, 1)]) => self.fit(dim.clone(), 1, to),
            (Term::Unary(op, _), [Element::Ratio(dim, divisor)]) => match op {
                UnaryOp::Floor => self.fit(dim.floor_div(*divisor), 1, to),
                UnaryOp::Ceil => self.fit(dim.ceil_div(*divisor), 1, to),
                UnaryOp::Neg => self.fit(-dim.clone(), *divisor, to),
                _ => None,
            },
            _ => None,
        }
    }

    fn binary(
        &mut self,
        op: BinaryOp,
        a: &Element,
        b: &Element,
        from: DType,
        to: DType,
    ) -> Option<Element> {
        use BinaryOp::*;
        if let (Some(a), Some(b)) = (a.number(), b.number()) {
            return Some(Element::Number(
                reference::binary(op, from, a, b).ok()?.cast(to),
            ));
        }
        let ((a, p), (b, q)) = (a.ratio()?, b.ratio()?);
        // A quotient is rounded unless its divisor is a power of two. Only its floor is then sure.
        if p.count_ones() != 1 || q.count_ones() != 1 {
            return None;
        }

        let divisor = p.max(q);
        let (left, right) = (&a * (divisor / p), &b * (divisor / q));
        let mut decided = |condition| Some(Element::Number(self.decide(condition)?.into()));
        match op {
            Eq => decided(Condition::eq(left, right)),
            Ne => decided(Condition::ne(left, right)),
            Lt => decided(Condition::lt(left, right)),
            Le => decided(Condition::le(left, right)),
            Min | Max => {
                let (low, high) = (Condition::le(&left, &right), Condition::ge(&left, &right));
                let extreme = match (self.g.proves(low), self.g.proves(high)) {
                    (false, false) if op == Min => left.min(right),
                    (false, false) => left.max(right),
                    (is_low, _) if is_low == (op == Min) => left,
                    _ => right,
                };
                self.fit(extreme, divisor, to)
            }
            // Arithmetic on dimensions saturates, where that on tensors wraps.
            _ if [&a, &b]
                .iter()
                .any(|x| x.as_const().is_some_and(|x| x.unsigned_abs() > 1 << 48)) =>
            {
                None
            }
            Add => self.fit(left + right, divisor, to),
            Sub => self.fit(left - right, divisor, to),
            Mul => self.fit(a * b, p * q, to),
            Div if to.is_float() => {
                let divisor = b.as_const().filter(|&b| b > 0)? * p;
                self.fit(a * q, divisor, to)
            }
            Div | Rem | Mod if to.is_integer() => {
                let is_plain = self.assume(Condition::ge(&b, 1))
                    && (op == Mod || self.assume(Condition::ge(&a, 0)));
                let result = if op == Div {
                    a.floor_div(b)
                } else {
                    a.modulo(b)
                };
                self.fit(result, 1, to).filter(|_| is_plain)
            }
            _ => None,
        }
    }

    /// The ratio, if an element of `dtype` holds it.
    fn fit(&mut self, dim: Dim, divisor: i64, dtype: DType) -> Option<Element> {
        let dim = self.g.checked(&dim).ok().filter(|_| divisor <= EXACT)?;
        let limit = match dtype {
            DType::I64 => return Some(Element::whole(dim)),
            DType::I32 => i32::MAX.into(),
            DType::F32 | DType::F64 => EXACT,
            _ => return None,
        };
        let fits =
            self.assume(Condition::le(&dim, limit)) && self.assume(Condition::ge(&dim, -limit));
        fits.then(|| match dim.as_const() {
            Some(number) => {
                Element::Number(Scalar::Float(number as f64 / divisor as f64).cast(dtype))
            }
            None => Element::Ratio(dim, divisor),
        })
    }

    fn assume(&mut self, condition: Condition) -> bool {
        self.decide(condition) == Some(true)
    }

    fn decide(&mut self, condition: Condition) -> Option<bool> {
        let is_settled =
            self.g.proves(condition.clone()) || self.g.proves(condition.clone().negated());
        (is_settled || self.may_guard).then(|| self.g.holds(condition))
    }
}
