//! Quantization. An importer spells out the real values, and a pass finds the integer contractions.

use pteron_tensor::DType;

use crate::{
    Affine, Builder, Condition, Dim, Error, Op, Quantizer, Result, Term, Type, Value, WeightFormat,
};

impl Builder {
    /// Floats as integers of `dtype`.
    pub fn quantize(&mut self, x: Value, quantizer: Quantizer, dtype: DType) -> Result<Value> {
        self.require_float(x)?;
        if !dtype.is_integer() {
            return Err(Error::invalid(format!("nothing is quantized to {dtype}")));
        }
        let x = self.cast(x, DType::F32)?;
        self.map(Term::Quantize(quantizer, 0), &[x], dtype)
    }

    /// The `F32` that integers stand for.
    pub fn dequantize(&mut self, q: Value, affine: Affine) -> Result<Value> {
        match self.dtype(q) {
            dtype if dtype.is_integer() => self.map(Term::Dequantize(affine, 0), &[q], DType::F32),
            dtype => Err(Error::invalid(format!(
                "a tensor of {dtype} is not quantized"
            ))),
        }
    }

    /// See [`Op::QuantizeDynamic`]. The axes from `axis` on make one row.
    pub fn quantize_dynamic(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.require_float(x)?;
        self.dim(x, axis)?;
        let x = self.cast(x, DType::F32)?;
        let ty = Type::new(DType::F32, self.shape(x));
        self.push(Op::QuantizeDynamic { axis }, vec![x], ty)
    }

    /// `F32` `[N, width]` from `N` stored rows and scales `[N, G]`. See [`Op::Dequantize`].
    pub fn dequantize_rows(
        &mut self,
        format: WeightFormat,
        data: Value,
        scales: Value,
        width: usize,
    ) -> Result<Value> {
        let [rows, size] = self.dims(data, "quantized weights")?;
        let [scaled, groups] = self.dims(scales, "the scales")?;
        let stored = match format {
            WeightFormat::Int8 => DType::I8,
            WeightFormat::Int4 => DType::U8,
        };
        if self.dtype(data) != stored {
            let dtype = self.dtype(data);
            return Err(Error::invalid(format!(
                "the weights must be {stored}, but are {dtype}"
            )));
        }

        let need = "the weights must fill their rows";
        self.require(Condition::eq(size, format.row_size(width)), need)?;
        self.require(Condition::eq(&rows, scaled), "each row must have scales")?;
        let need = "the groups must divide a row";
        self.require(Condition::ge(&groups, 1), need)?;
        self.require(Condition::eq(Dim::from(width).modulo(groups), 0), need)?;

        let inputs = vec![data, self.cast(scales, DType::F32)?];
        let ty = Type::new(DType::F32, [rows, width.into()]);
        self.push(Op::Dequantize(format), inputs, ty)
    }

    /// `I8` weights of any rank times a vector of scales along one axis.
    pub fn dequantize_channels(
        &mut self,
        data: Value,
        scales: Value,
        axis: usize,
    ) -> Result<Value> {
        let data = self.move_axis(data, axis, 0)?;
        let shape = self.shape(data);
        let width = self.count(&shape[1..])?;
        let width = self.pin(&width) as usize;

        let rows = self.reshape(data, &[shape[0].clone(), width.into()])?;
        let scales = self.reshape(scales, &[shape[0].clone(), Dim::ONE])?;
        let real = self.dequantize_rows(WeightFormat::Int8, rows, scales, width)?;
        let real = self.reshape(real, &shape)?;
        self.move_axis(real, 0, axis)
    }
}
