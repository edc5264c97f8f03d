//! Matrix products, convolution, pooling and attention. Images are channels-last.

use pteron_tensor::DType;

use crate::{
    Attention, Builder, Condition, Dim, Epilogue, Error, Op, PoolKind, Result, Type, Value, Window,
};

/// The largest kernel size, stride, dilation or padding. Window arithmetic can't overflow below it.
const MAX_WINDOW: usize = 1 << 24;

impl Builder {
    /// `[.., M, K]` times `[.., K, N]` in the promoted type. The leading axes broadcast.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let dtype = self.dtype(a).promote(self.dtype(b));
        let (mut a, mut b) = (self.cast(a, dtype)?, self.cast(b, dtype)?);
        let (left, right) = (self.shape(a), self.shape(b));
        let ([batch_a @ .., m, k], [batch_b @ .., inner, n]) = (&left[..], &right[..]) else {
            let (left, right) = (self.describe(&left), self.describe(&right));
            return Err(Error::invalid(format!(
                "a matrix product needs two axes on each side, but got {left} and {right}"
            )));
        };
        let need = "the inner sizes of a matrix product must agree";
        self.require(Condition::eq(k, inner), need)?;

        let batch = self.broadcast_shape(&[batch_a.to_vec(), batch_b.to_vec()])?;
        let batched =
            |rows: &Dim, columns: &Dim| [&batch[..], &[rows.into(), columns.into()]].concat();
        if !batch_b.is_empty() {
            a = self.broadcast_to(a, &batched(m, k))?;
            b = self.broadcast_to(b, &batched(inner, n))?;
        }
        let ty = Type::new(dtype, batched(m, n));
        self.push(Op::MatMul(Epilogue::default()), vec![a, b], ty)
    }

    /// Correlates `[N, H, W, C]` with a filter `[O, KH, KW, C / groups]`, in the promoted type.
    pub fn conv(
        &mut self,
        x: Value,
        filter: Value,
        window: Window,
        groups: usize,
    ) -> Result<Value> {
        let [batch, height, width, channels] = self.dims(x, "a convolution's input")?;
        let [outputs, rows, columns, depth] = self.dims(filter, "a convolution's filter")?;

        self.require(Condition::ge(groups, 1), "there must be a group")?;
        let need = "the filter must have the window's size";
        self.require(Condition::eq(rows, window.kernel[0]), need)?;
        self.require(Condition::eq(columns, window.kernel[1]), need)?;
        let need = "the input must have as many channels as the filter takes";
        self.require(Condition::eq(channels, depth * groups), need)?;
        let need = "the groups must divide the output channels";
        self.require(Condition::eq(outputs.modulo(groups), 0), need)?;
        let [height, width] = self.slide(&window, [height, width])?;

        let dtype = self.dtype(x).promote(self.dtype(filter));
        let inputs = vec![self.cast(x, dtype)?, self.cast(filter, dtype)?];
        let epilogue = Epilogue::default();
        let op = Op::Conv {
            window,
            groups,
            epilogue,
        };
        self.push(
            op,
            inputs,
            Type::new(dtype, [batch, height, width, outputs]),
        )
    }

    /// Pools `[N, H, W, C]`. For an average, divide a sum by the window's size or by a sum of ones.
    pub fn pool(&mut self, kind: PoolKind, x: Value, window: Window) -> Result<Value> {
        let [batch, height, width, channels] = self.dims(x, "a pooling's input")?;
        let [height, width] = self.slide(&window, [height, width])?;
        let dtype = match kind {
            PoolKind::ArgMax => DType::I64,
            PoolKind::Max | PoolKind::Sum => self.dtype(x),
        };
        let ty = Type::new(dtype, [batch, height, width, channels]);
        self.push(Op::Pool { kind, window }, vec![x], ty)
    }

    /// See [`Attention`] for the layouts. The mask is added, and is cast and broadcast to fit.
    pub fn attention(
        &mut self,
        attention: Attention,
        [q, k, v]: [Value; 3],
        mask: Option<Value>,
    ) -> Result<Value> {
        let dtype = self.require_float(q)?;
        let [batch, queries, heads, depth] = self.dims(q, "the queries")?;
        let [_, keys, groups, _] = self.dims(k, "the keys")?;
        let [_, _, _, width] = self.dims(v, "the values")?;

        let need = "the heads of the keys must divide those of the queries";
        self.require(Condition::ge(&groups, 1), need)?;
        self.require(Condition::eq(heads.modulo(&groups), 0), need)?;

        let mut inputs = vec![q];
        for (x, last) in [(k, &depth), (v, &width)] {
            inputs.push(self.full(dtype, &[&batch, &keys, &groups, last].map(Dim::from), x)?);
        }
        if let Some(mask) = mask {
            let shape = [&batch, &heads, &queries, &keys].map(Dim::from);
            inputs.push(self.full(dtype, &shape, mask)?);
        }
        let ty = Type::new(dtype, [batch, queries, heads, width]);
        self.push(Op::Attention(attention), inputs, ty)
    }

    /// How many places a window takes along the height and along the width.
    fn slide(&mut self, window: &Window, mut sizes: [Dim; 2]) -> Result<[Dim; 2]> {
        let steps = [window.kernel, window.stride, window.dilation].concat();
        let pads = [window.pad_before, window.pad_after].concat();
        if steps.contains(&0) || steps.iter().chain(&pads).any(|&x| x > MAX_WINDOW) {
            return Err(Error::invalid(format!(
                "a window's size, stride and dilation must be from 1 to {MAX_WINDOW}"
            )));
        }

        for (axis, size) in sizes.iter_mut().enumerate() {
            let stride = window.stride[axis];
            let reach = (window.kernel[axis] - 1) * window.dilation[axis] + 1;
            let leading = &*size + window.pad_before[axis];
            let overhang = if window.ceil_mode { stride - 1 } else { 0 };
            let padded = &leading + window.pad_after[axis] + overhang;

            self.require(Condition::ne(&*size, 0), "an image must not be empty")?;
            let need = "the window must fit in the padded input";
            self.require(Condition::le(reach, &padded), need)?;

            let last = (padded - reach).floor_div(stride);
            let cut = window.ceil_mode && self.holds(Condition::ge(&last * stride, leading));
            *size = if cut { last } else { last + 1 };
        }
        Ok(sizes)
    }
}
