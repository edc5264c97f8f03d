//! The text form of graphs, for snapshots and for `pteron inspect`.

use std::fmt::{self, Display, Formatter};

use crate::{
    Activation, Activations, Dim, Epilogue, Formula, Graph, Op, Term, Type, Value, Window,
};

/// Shows a list as `[a, b, c]`.
pub struct Shape<'a, T>(pub &'a [T]);

impl<T: Display> Display for Shape<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.0.iter().map(T::to_string).collect();
        write!(f, "[{}]", items.join(", "))
    }
}

fn name(variant: impl fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

/// Writes the words whose flags are set.
fn flags(f: &mut Formatter<'_>, flags: &[(bool, &str)]) -> fmt::Result {
    let mut set = flags.iter().filter(|flag| flag.0);
    set.try_for_each(|(_, word)| write!(f, " {word}"))
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, Shape(&self.shape))
    }
}

impl Display for Formula {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut readers = vec![0; self.terms.len()];
        for (term, _) in &self.terms {
            term.with_operands(|operand| {
                readers[operand] += 1;
                operand
            });
        }

        // A term with several readers is named, so that the text stays linear in the formula.
        let mut texts: Vec<String> = Vec::new();
        for (position, &(term, dtype)) in self.terms.iter().enumerate() {
            let text = match term {
                Term::Input(input) => format!("x{input}"),
                Term::Const(value) => value.to_string(),
                Term::Cast(a) => format!("{dtype}({})", texts[a]),
                Term::Quantize(_, a) => format!("quantize({})", texts[a]),
                Term::Dequantize(_, a) => format!("dequantize({})", texts[a]),
                Term::Unary(op, a) => format!("{}({})", name(op), texts[a]),
                Term::Binary(op, a, b) => format!("{}({}, {})", name(op), texts[a], texts[b]),
                Term::Select(c, a, b) => {
                    format!("select({}, {}, {})", texts[c], texts[a], texts[b])
                }
            };
            if readers[position] > 1 && !matches!(term, Term::Input(_) | Term::Const(_)) {
                write!(f, "t{position} = {text}; ")?;
                texts.push(format!("t{position}"));
            } else {
                texts.push(text);
            }
        }
        f.write_str(texts.last().map_or("", String::as_str))
    }
}

impl Display for Window {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.kernel[0], self.kernel[1])?;
        for (word, pair, usual) in [
            ("stride", self.stride, 1),
            ("dilation", self.dilation, 1),
            ("pad", self.pad_before, 0),
        ] {
            if pair != [usual; 2] {
                write!(f, " {word}={}x{}", pair[0], pair[1])?;
            }
        }
        Ok(())
    }
}

impl Display for Epilogue {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        flags(
            f,
            &[
                (self.scale, "+scale"),
                (self.bias, "+bias"),
                (self.residual, "+residual"),
            ],
        )?;
        match self.activation {
            None => Ok(()),
            Some(Activation::Clamp(least, greatest)) => write!(f, " +clamp({least}, {greatest})"),
            Some(Activation::Unary(op)) => write!(f, " +{}", name(op)),
        }?;
        flags(f, &[(self.quantizer.is_some(), "+quantize")])
    }
}

impl Display for Activations {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Static(_) => "static",
            Self::Dynamic => "dynamic",
            Self::Float => "float",
        })
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(position) => write!(f, "input {position}"),
            Self::Const(constant) if constant.0.len() == 1 => {
                write!(f, "const {}", constant.0.get(0))
            }
            Self::Const(_) => write!(f, "const"),
            Self::Random(_) => write!(f, "random"),
            Self::State(slot) => write!(f, "state {slot}"),
            Self::Store(slot) => write!(f, "store {slot}"),
            Self::Read(symbol) => write!(f, "read {}", Dim::from(*symbol)),
            Self::If(symbol) => write!(f, "if {}", Dim::from(*symbol)),
            Self::Size(dim) => write!(f, "size {dim}"),
            Self::Iota | Self::Reshape | Self::Broadcast => write!(f, "{}", name(self)),
            Self::Permute(order) => write!(f, "permute {order:?}"),
            Self::Slice { axis, start, step } => {
                write!(f, "slice axis={axis} from={start} step={step}")
            }
            Self::Concat { axis } => write!(f, "concat axis={axis}"),
            Self::Map(formula) if formula.is_identity() => write!(f, "copy"),
            Self::Map(formula) => write!(f, "map {{{formula}}}"),
            Self::Gather { .. } => write!(f, "gather"),
            Self::Scatter { combine: None, .. } => write!(f, "scatter"),
            Self::Scatter {
                combine: Some(with),
                ..
            } => write!(f, "scatter {}", name(with)),
            Self::Reduce { reduction, axes } => write!(f, "{} axes={axes:?}", name(reduction)),
            Self::ArgReduce {
                largest: true,
                axis,
            } => write!(f, "argmax axis={axis}"),
            Self::ArgReduce { axis, .. } => write!(f, "argmin axis={axis}"),
            Self::Cumulative { reduction, axis } => {
                write!(f, "cumulative {} axis={axis}", name(reduction))
            }
            Self::ArgSort { descending } => {
                write!(f, "argsort")?;
                flags(f, &[(*descending, "descending")])
            }
            Self::MatMul(epilogue) => write!(f, "matmul{epilogue}"),
            Self::Conv {
                window,
                groups: 1,
                epilogue,
            } => write!(f, "conv {window}{epilogue}"),
            Self::Conv {
                window,
                groups,
                epilogue,
            } => write!(f, "conv {window} groups={groups}{epilogue}"),
            Self::QMatMul {
                activations,
                format,
                epilogue,
            } => write!(f, "qmatmul {activations} {}{epilogue}", name(format)),
            Self::QConv {
                activations,
                window,
                groups,
                epilogue,
            } => write!(f, "qconv {activations} {window} groups={groups}{epilogue}"),
            Self::Dequantize(format) => write!(f, "dequantize {}", name(format)),
            Self::QuantizeDynamic { axis } => write!(f, "quantize_dynamic axis={axis}"),
            Self::Fft { inverse: true } => write!(f, "inverse_fft"),
            Self::Fft { inverse: false } => write!(f, "fft"),
            Self::Pool { kind, window } => write!(f, "pool {} {window}", name(kind)),
            Self::Softmax { log: true } => write!(f, "log_softmax"),
            Self::Softmax { log: false } => write!(f, "softmax"),
            Self::Norm(norm) => {
                write!(
                    f,
                    "{}",
                    if norm.centered {
                        "layer_norm"
                    } else {
                        "rms_norm"
                    }
                )?;
                flags(f, &[(norm.weight, "+weight"), (norm.bias, "+bias")])
            }
            Self::Sample => write!(f, "sample"),
            Self::CachedAttention { scale, offset } => {
                write!(
                    f,
                    "cached_attention scale={:.4} at={offset}",
                    scale.to_f64()
                )
            }
            Self::Attention(attention) => {
                write!(f, "attention scale={:.4}", attention.scale.to_f64())?;
                flags(
                    f,
                    &[
                        (attention.causal, "causal"),
                        (attention.zero_masked_rows, "zero_masked_rows"),
                        (attention.mask_replaces, "mask_replaces"),
                    ],
                )
            }
        }
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.symbols())?;
        for (value, node) in self.nodes() {
            write!(f, "{value}: {} = {}", node.ty, node.op)?;
            if !node.inputs.is_empty() {
                write!(f, " {}", Shape(&node.inputs))?;
            }
            writeln!(f)?;
        }
        writeln!(f, "return {}", Shape(self.outputs()))
    }
}
