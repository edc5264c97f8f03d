//! Products and convolutions of every type. Quantized weights are read as they are stored.

use pteron_compiler::{Layout, Step, Storage};
use pteron_graph::{
    Activation, Activations, Affine, Dim, Epilogue, Error, Op, Result, WeightFormat, Window,
};
use pteron_tensor::DType;

use super::library::{Matrices, Terms};
use super::rows::RowQuantizer;
use super::window::Geometry;
use super::{Binder, Kit, TILE, function};
use crate::compile::{Template, number, template};
use crate::params::{Address, Divisor, params};
use crate::walk::{Axes, Walk};
use crate::work::{Grid, Kernel, THREADS, Work};

/// The rows that a warp of `contract_columns` takes.
const FEW: usize = 8;

/// A convolution's group with fewer outputs than this goes to `contract_points`.
const NARROW: i64 = 8;

params! {
    #[derive(Default)]
    struct Requantize {
        reciprocal: u64,
        zero_point: i32,
        least: i32,
        greatest: i32,
    }
}

params! {
    struct Finish {
        bias: Address,
        residual: Address,
        clamps: bool,
        least: u64,
        most: u64,
        quantizer: Requantize,
    }
}

params! {
    /// Strides are in elements, or for quantized weights in bytes.
    struct Params {
        rows: usize,
        columns: usize,
        depth: usize,
        batch_count: usize,
        /// Where each batch begins in `x` and in `w`.
        batches: Walk,
        x: Address,
        x_row: usize,
        x_depth: usize,
        x_scale: u64,
        zero_point: i32,
        w: Address,
        w_depth: usize,
        w_column: usize,
        scales: Address,
        /// The scales of one column, and the weights that share each.
        scale_count: usize,
        scale_span: Divisor,
        y: Address,
        y_batch: usize,
        y_row: usize,
        window: Geometry,
        group_channels: Divisor,
        epilogue: Finish,
    }
}

impl Params {
    /// Of a product whose batches lie evenly apart.
    fn matrices(&self) -> Option<Matrices> {
        let strides = self.batches.as_line()?;
        Some(Matrices {
            sizes: [self.batch_count, self.rows, self.columns, self.depth],
            left: [strides[0], self.x_row, self.x_depth],
            right: [strides[1], self.w_depth, self.w_column],
        })
    }
}

/// The four operators, as one.
struct Contraction {
    /// With the number of groups.
    window: Option<(Window, usize)>,
    format: Option<WeightFormat>,
    activations: Activations,
    epilogue: Epilogue,
    /// The type of the result before any quantizer.
    dtype: DType,
    /// The leading axes of a product whose right side has them too.
    batches: Option<Axes>,
}

impl Contraction {
    fn of(step: &Step) -> Result<Self> {
        let (window, format, activations) = match step.op {
            Op::Conv { window, groups, .. } => (Some((window, groups)), None, Activations::Float),
            Op::QMatMul {
                activations,
                format,
                ..
            } => (None, Some(format), activations),
            Op::QConv {
                activations,
                window,
                groups,
                ..
            } => (
                Some((window, groups)),
                Some(WeightFormat::Int8),
                activations,
            ),
            _ => (None, None, Activations::Float),
        };
        let Some(epilogue) = step.op.epilogue().filter(|epilogue| !epilogue.scale) else {
            return Err(Error::internal("a scale was left out of its weights"));
        };

        let [x, w] = [0, 1].map(|input| &step.inputs[input].layout);
        Ok(Self {
            batches: (window.is_none() && w.shape.len() > 2)
                .then(|| Axes::new(&[x, w], 0..w.shape.len() - 2)),
            dtype: format.map_or(step.output.dtype, |_| DType::F32),
            window,
            format,
            activations,
            epilogue,
        })
    }

    /// Whether it is a convolution for cuBLASLt, which needs no time to plan. A clamp with a ceiling
    /// is left to cuDNN, which alone fuses it.
    fn is_pointwise(&self) -> bool {
        let activation = self.epilogue.activation;
        self.window == Some((Window::new([1, 1]), 1))
            && !matches!(activation, Some(Activation::Clamp(_, most)) if most.to_f64().is_finite())
    }

    /// Whether it is a product for `contract_nibbles`, which loads 32 weights at once.
    fn is_of_bytes(&self, step: &Step) -> bool {
        let is_whole = |size: &Dim, unit: i64| size.as_const().is_some_and(|size| size % unit == 0);
        let (x, w) = (&step.inputs[0].layout, &step.inputs[1].layout);
        (self.format, self.activations) == (Some(WeightFormat::Int4), Activations::Dynamic)
            && is_whole(
                &x.shape[x.shape.len() - 1].floor_div(&step.inputs[2].layout.shape[1]),
                32,
            )
            && is_whole(&w.offset, 16)
            && matches!(step.inputs[1].storage, Storage::Constant(_))
    }

    fn fill(&self, template: Template, step: &Step) -> Template {
        let activation = match self.epilogue.activation {
            Some(Activation::Unary(op)) => function(op),
            _ => String::new(),
        };
        let is_grouped = self.format.is_some() && !step.inputs[2].layout.shape[1].is_one();
        template
            .dtype("X", step.inputs[0].dtype)
            .dtype("W", step.inputs[1].dtype)
            .dtype("R", self.dtype)
            .dtype("Y", step.output.dtype)
            .constant("BITS", self.format.map_or(0, bits))
            .constant("IS_GROUPED", is_grouped)
            .constant("IS_WINDOWED", self.window.is_some())
            .define("ACTIVATE", activation)
            .walk("batches", self.batches.as_ref().unwrap_or(&Axes::line(2)))
    }

    /// For a product whose right side is one matrix. The other kinds change what differs.
    fn plain_params(&self, work: &Work<'_>) -> Params {
        let (x, w, result) = (work.layout(0), work.layout(1), work.result());
        let (depth, columns) = (
            x.shape[x.shape.len() - 1],
            result.shape[result.shape.len() - 1],
        );
        let [w_depth, w_column] = match self.format {
            Some(format) => [1, format.row_size(depth)],
            None => last_two(&w.strides),
        };
        let affine = match self.activations {
            Activations::Static(affine) => affine,
            _ => Affine {
                scale: 1.0,
                zero_point: 0,
            },
        };
        let scale_count = self.format.map_or(1, |_| work.layout(2).shape[1]);
        Params {
            rows: result.element_count() / columns,
            columns,
            depth,
            batch_count: 1,
            batches: Walk::line(1, &[0, 0]),
            x: work.inputs[0],
            x_row: row_stride(x),
            x_depth: 1,
            x_scale: affine.scale.to_bits().into(),
            zero_point: affine.zero_point,
            w: work.inputs[1],
            w_depth,
            w_column,
            scales: self.format.map(|_| work.inputs[2]).unwrap_or_default(),
            scale_count,
            scale_span: Divisor(depth / scale_count),
            y: work.output,
            y_batch: 0,
            y_row: columns,
            window: Geometry::default(),
            group_channels: Divisor::default(),
            epilogue: self.finish(work),
        }
    }

    fn params(&self, work: &Work<'_>) -> Params {
        let (plain, x, w) = (self.plain_params(work), work.layout(0), work.layout(1));
        if let Some((window, groups)) = &self.window {
            let (columns, depth) = (plain.columns / groups, w.shape[1..].iter().product());
            return Params {
                columns,
                depth,
                batch_count: *groups,
                batches: Walk::line(*groups, &[w.shape[3], columns * depth]),
                w_depth: 1,
                w_column: depth,
                y_batch: columns,
                window: Geometry::new(window, work),
                group_channels: Divisor(w.shape[3]),
                ..plain
            };
        }
        let Some(axes) = &self.batches else {
            return plain;
        };
        let (batches, [rows, _], [x_row, x_depth]) =
            (axes.walk(&[x, w]), last_two(&x.shape), last_two(&x.strides));
        Params {
            rows,
            batch_count: batches.count(),
            batches,
            x_row,
            x_depth,
            y_batch: rows * plain.columns,
            ..plain
        }
    }

    fn finish(&self, work: &Work<'_>) -> Finish {
        let operands = self.epilogue.operands(&work.inputs);
        let [_, bias, residual] = operands.map(|operand| operand.copied().unwrap_or_default());
        let limits = match self.epilogue.activation {
            Some(Activation::Clamp(least, most)) => {
                Some([least, most].map(|limit| number(self.dtype, limit)))
            }
            _ => None,
        };
        let [least, most] = limits.unwrap_or_default();
        let quantizer = self.epilogue.quantizer.map(|quantizer| Requantize {
            reciprocal: quantizer.affine.scale.recip().to_bits().into(),
            zero_point: quantizer.affine.zero_point,
            least: quantizer.least,
            greatest: quantizer.greatest,
        });
        Finish {
            bias,
            residual,
            clamps: limits.is_some(),
            least,
            most,
            quantizer: quantizer.unwrap_or_default(),
        }
    }
}

/// The kernels that some shape of a step could need.
enum Engine {
    Points(Kernel<Params>),
    Tiles(Kernel<Params>),
    Columns(Kernel<Params>),
    /// Columns for few rows, and otherwise tiles.
    Either([Kernel<Params>; 2]),
}

impl Engine {
    fn new(contraction: &Contraction, step: &Step, kit: &mut Kit) -> Self {
        let is_decoder = kit.is_decoder;
        let mut add = |template| kit.add(contraction.fill(template, step));
        let points = template!("contract_points", "stored", "window", "contraction");
        let tiles = template!("contract_tiles", "stored", "window", "contraction", "tile");
        let columns = template!(
            "contract_columns",
            "stored",
            "window",
            "contraction",
            "across"
        );
        let columns = columns.constant("FEW", FEW);

        let (w, result) = (&step.inputs[1].layout, &step.output.layout.shape);
        if let Some((_, groups)) = contraction.window {
            return match result[3].as_const() {
                Some(outputs) if outputs / (groups as i64) < NARROW => Self::Points(add(points)),
                _ => Self::Tiles(add(tiles)),
            };
        }

        if contraction.is_of_bytes(step) {
            let nibbles = template!(
                "contract_nibbles",
                "stored",
                "window",
                "contraction",
                "across"
            );
            return Self::Columns(add(nibbles.constant("FEW", FEW)));
        }

        let along_depth = contraction.format.is_some() || w.strides[w.strides.len() - 2].is_one();
        let first_row_axis = contraction.batches.as_ref().map_or(0, |_| result.len() - 2);
        match Dim::product(&result[first_row_axis..result.len() - 1]).as_const() {
            None if along_depth && is_decoder => Self::Columns(add(columns)),
            None if along_depth => Self::Either([add(columns), add(tiles)]),
            Some(rows) if along_depth && rows <= FEW as i64 => Self::Columns(add(columns)),
            _ => Self::Tiles(add(tiles)),
        }
    }

    fn launch(&self, work: &mut Work<'_>, params: Params) -> Result<()> {
        let Params {
            rows,
            columns,
            batch_count,
            ..
        } = params;
        let warps = THREADS / 32;
        let by_columns = (batch_count * columns * rows.div_ceil(FEW)).div_ceil(warps);
        let by_columns = Grid::new(by_columns, [32, warps]);
        let tiles = batch_count * rows.div_ceil(TILE) * columns.div_ceil(TILE);

        let (kernel, grid) = match self {
            Self::Points(kernel) => (kernel, Grid::of_threads(work.result().element_count())),
            Self::Columns(kernel) => (kernel, by_columns),
            Self::Either([kernel, _]) if rows <= FEW => (kernel, by_columns),
            Self::Tiles(kernel) | Self::Either([_, kernel]) => {
                (kernel, Grid::new(tiles, [THREADS, 1]))
            }
        };
        work.launch(kernel, grid, params)
    }
}

pub(super) fn choose(step: &Step, kit: &mut Kit) -> Result<Binder> {
    let contraction = Contraction::of(step)?;
    let engine = Engine::new(&contraction, step, kit);
    let packs = contraction.is_of_bytes(step);
    let rounder =
        (contraction.activations == Activations::Dynamic).then(|| RowQuantizer::new(kit, packs));
    let library = match step.op {
        // A library's order of summation changes with the number of rows.
        _ if kit.is_decoder => None,
        Op::MatMul(_) => Terms::of_product(step, kit),
        Op::Conv { .. } if contraction.is_pointwise() => Terms::of_product(step, kit),
        Op::Conv { .. } => Terms::of_cudnn(step, kit),
        _ => None,
    };

    Ok(Box::new(move |work| {
        let mut params = contraction.params(work);
        let window = contraction.window.filter(|_| !contraction.is_pointwise());
        match (&library, window, params.matrices()) {
            (Some(terms), Some((window, groups)), _) => {
                terms.offer_convolution(work, &window, groups)?
            }
            (Some(terms), None, Some(matrices)) => terms.offer_product(work, matrices)?,
            _ => {}
        }
        if let Some(rounder) = &rounder {
            let x = work.layout(0);
            if packs {
                params.x_row = params.depth + 16;
                params.x = work.scratch(params.rows, params.x_row);
            } else {
                params.x = work.scratch(x.element_count(), size_of::<f32>());
            }
            let axis = contraction.window.map_or(x.shape.len() - 1, |_| 1);
            rounder.launch(work, axis, params.x)?;
        }
        engine.launch(work, params)
    }))
}

params! {
    struct Dequantize {
        count: usize,
        width: Divisor,
        group: Divisor,
        row_size: usize,
        weights: Address,
        scales: Address,
        y: Address,
    }
}

pub(super) fn dequantize(format: WeightFormat, kit: &mut Kit) -> Binder {
    let kernel = kit.add(template!("dequantize_rows", "stored").constant("BITS", bits(format)));
    Box::new(move |work| {
        let (count, width) = (work.result().element_count(), work.result().shape[1]);
        let params = Dequantize {
            count,
            width: Divisor(width),
            group: Divisor(width / work.layout(1).shape[1]),
            row_size: format.row_size(width),
            weights: work.inputs[0],
            scales: work.inputs[1],
            y: work.output,
        };
        work.launch(&kernel, Grid::of_threads(count), params)
    })
}

fn bits(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Int8 => 8,
        WeightFormat::Int4 => 4,
    }
}

fn last_two(numbers: &[usize]) -> [usize; 2] {
    [numbers[numbers.len() - 2], numbers[numbers.len() - 1]]
}

/// The stride between the lines of a view that has them evenly apart. An axis of size 1 may have any.
fn row_stride(x: &Layout<usize>) -> usize {
    let last = x.shape.len() - 1;
    let axis = (0..last).rfind(|&axis| x.shape[axis] > 1);
    axis.map_or(x.shape[last], |axis| x.strides[axis])
}
