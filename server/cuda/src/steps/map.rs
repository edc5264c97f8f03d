//! Elementwise steps. Each distinct formula becomes a kernel of its own.

use std::slice;

use pteron_compiler::{Layout, Step, Storage, View};
use pteron_graph::{BinaryOp, Dim, Formula, Result, Term};
use pteron_tensor::DType;

use super::{Binder, Kit, function, pack};
use crate::compile::{c_type, number, template};
use crate::params::{Address, Alarm, Base, params};
use crate::walk::{Axes, Walk};
use crate::work::{Grid, Kernel, Work};

/// The fewest elements that one thread takes.
const EACH: usize = 4;

params! {
    struct Params {
        count: usize,
        views: Vec<Address>,
        elements: Walk,
        numbers: Vec<u64>,
        seed: Address,
        alarm: Alarm,
    }
}

/// C statements that end by declaring `result`.
#[derive(Default)]
struct Code {
    text: String,
    numbers: Vec<u64>,
    can_fail: bool,
    is_random: bool,
}

impl Code {
    fn giving(expression: &str) -> Self {
        Self {
            text: format!("const auto result = {expression};"),
            ..Self::default()
        }
    }

    fn of(formula: &Formula) -> Self {
        let mut code = Self::default();
        for (position, &(term, dtype)) in formula.terms.iter().enumerate() {
            let (value, ty) = (code.term(term, dtype, formula), c_type(dtype));
            code.text += &match term {
                Term::Input(_) | Term::Const(_) => format!("const auto t{position} = {value}; "),
                _ => format!("const auto t{position} = cast<{ty}>({value}); "),
            };
        }
        code.text += &format!("const auto result = t{};", formula.terms.len() - 1);
        code
    }

    fn term(&mut self, term: Term, dtype: DType, formula: &Formula) -> String {
        use BinaryOp::{Div, FloorDiv, Mod, Rem};

        match term {
            Term::Input(input) => format!("x{input}[i]"),
            Term::Const(value) => self.number(dtype, number(dtype, value.cast(dtype))),
            Term::Cast(a) => format!("t{a}"),
            Term::Quantize(quantizer, a) => {
                let reciprocal = self.real(quantizer.affine.scale.recip());
                let limits = [
                    quantizer.affine.zero_point,
                    quantizer.least,
                    quantizer.greatest,
                ];
                let limits = limits.map(|limit| self.integer(limit)).join(", ");
                format!("quantize(t{a}, {reciprocal}, {limits})")
            }
            Term::Dequantize(affine, a) => {
                let (scale, zero_point) =
                    (self.real(affine.scale), self.integer(affine.zero_point));
                format!("dequantize(t{a}, {scale}, {zero_point})")
            }
            Term::Unary(op, a) => format!("{}(t{a})", function(op)),
            Term::Binary(op @ (Div | FloorDiv | Rem | Mod), a, b)
                if may_be_zero(formula.terms[b]) =>
            {
                self.can_fail = true;
                format!("{}(t{a}, checked_divisor(t{b}, p.alarm))", function(op))
            }
            Term::Binary(op, a, b) => format!("{}(t{a}, t{b})", function(op)),
            Term::Select(c, a, b) => format!("t{c} ? t{a} : t{b}"),
        }
    }

    fn real(&mut self, value: f32) -> String {
        self.number(DType::F32, value.to_bits().into())
    }

    fn integer(&mut self, value: i32) -> String {
        self.number(DType::I64, value as u64)
    }

    fn number(&mut self, dtype: DType, bits: u64) -> String {
        self.numbers.push(bits);
        format!(
            "number<{}>(p.numbers[{}])",
            c_type(dtype),
            self.numbers.len() - 1
        )
    }
}

/// Whether a divisor is an integer that could be zero.
fn may_be_zero((term, dtype): (Term, DType)) -> bool {
    !dtype.is_float() && !matches!(term, Term::Const(value) if value.to_bool())
}

/// A compiled elementwise kernel.
pub(super) struct Map {
    kernel: Kernel<Params>,
    axes: Axes,
    each: usize,
    numbers: Vec<u64>,
    uses_alarm: bool,
    is_random: bool,
}

impl Map {
    fn new(code: Code, output: &View<Dim>, inputs: &[View<Dim>], kit: &mut Kit) -> Self {
        let axes = Axes::whole(&layouts(output, inputs));
        let is_packed = |length: usize, view: &View<Dim>| {
            let merged = axes.merged(&view.layout);
            merged.strides.last().is_some_and(Dim::is_one) && pack::fits_lines(length, &merged)
        };
        let full = Some(pack::full(output.dtype)).filter(|&length| is_packed(length, output));
        let length = full.unwrap_or(1);

        let fetch = inputs.iter().zip(1..).map(|(input, view)| {
            let (ty, is_packed) = (c_type(input.dtype), length > 1 && is_packed(length, input));
            let name = view - 1;
            format!("const auto x{name} = fetch<{ty}, {is_packed}>(p, {view}, at[{view}]); ")
        });
        let (each, writes_state) = (
            EACH.max(length),
            matches!(output.storage, Storage::State(_)),
        );
        let template = template!("map", "pack")
            .dtype("Y", output.dtype)
            .constant("PACK", length)
            .constant("EACH", each)
            .constant("VIEWS", axes.views())
            .constant("WRITES_STATE", writes_state)
            .define("FETCH", fetch.collect::<String>())
            .define("FORMULA", &code.text)
            .walk("elements", &axes)
            .list("views", axes.views())
            .list("numbers", code.numbers.len());
        Self {
            kernel: kit.add(template),
            axes,
            each,
            numbers: code.numbers,
            uses_alarm: code.can_fail || writes_state,
            is_random: code.is_random,
        }
    }

    /// For [`Map::apply_to_output`], with a formula of one input.
    pub(super) fn in_place(formula: &Formula, step: &Step, kit: &mut Kit) -> Self {
        Self::new(
            Code::of(formula),
            &step.output,
            slice::from_ref(&step.output),
            kit,
        )
    }

    pub(super) fn apply_to_output(&self, work: &mut Work<'_>) -> Result<()> {
        let elements = self.axes.walk(&[work.result(); 2]);
        self.launch(work, vec![work.output; 2], elements, self.numbers.clone())
    }

    fn launch(
        &self,
        work: &mut Work<'_>,
        views: Vec<Address>,
        elements: Walk,
        numbers: Vec<u64>,
    ) -> Result<()> {
        let count = elements.count();
        let params = Params {
            count,
            views,
            elements,
            numbers,
            seed: match self.is_random {
                true => Address::new(Base::Seed, 0),
                false => Address::default(),
            },
            alarm: Alarm {
                step: work.alarm().step.filter(|_| self.uses_alarm),
            },
        };
        work.launch(
            &self.kernel,
            Grid::of_threads(count.div_ceil(self.each)),
            params,
        )
    }
}

fn layouts<'a, D>(output: &'a View<D>, inputs: &'a [View<D>]) -> Vec<&'a Layout<D>> {
    ([output].into_iter().chain(inputs).map(|view| &view.layout)).collect()
}

/// With `size`, that is the code's one number.
fn binder(code: Code, size: Option<Dim>, step: &Step, kit: &mut Kit) -> Binder {
    let map = Map::new(code, &step.output, &step.inputs, kit);
    Box::new(move |work| {
        let views = [&[work.output], &work.inputs[..]].concat();
        let elements = map
            .axes
            .walk(&layouts(&work.step.output, &work.step.inputs));
        let numbers = match &size {
            Some(size) => vec![size.evaluate(work.symbols) as u64],
            None => map.numbers.clone(),
        };
        map.launch(work, views, elements, numbers)
    })
}

pub(super) fn formula(formula: &Formula, step: &Step, kit: &mut Kit) -> Binder {
    binder(Code::of(formula), None, step, kit)
}

pub(super) fn size(size: Dim, step: &Step, kit: &mut Kit) -> Binder {
    binder(Code::giving("i64(p.numbers[0])"), Some(size), step, kit)
}

pub(super) fn iota(step: &Step, kit: &mut Kit) -> Binder {
    binder(Code::giving("start + i"), None, step, kit)
}

pub(super) fn random(step: &Step, kit: &mut Kit) -> Binder {
    let code = Code {
        is_random: true,
        ..Code::giving("uniform(u64(p.seed), start + i)")
    };
    binder(code, None, step, kit)
}
