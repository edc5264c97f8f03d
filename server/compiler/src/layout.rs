//! Strided layouts, and what each view operator does to one.

use pteron_graph::{Dim, Op};

use crate::Access;

/// Puts the element at `index` at `offset + index · strides`, counted in elements.
///
/// An axis of size 1 may have any stride.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout<D> {
    pub offset: D,
    pub shape: Vec<D>,
    pub strides: Vec<D>,
}

impl Layout<Dim> {
    pub(crate) fn dense(shape: &[Dim]) -> Self {
        Self {
            offset: Dim::ZERO,
            shape: shape.to_vec(),
            strides: dense_strides(shape, Dim::ONE),
        }
    }

    /// The layout of a view of this one, which has `shape`. `None` if a reshape takes a copy.
    pub(crate) fn through(&self, view: &Op, shape: &[Dim]) -> Option<Self> {
        let mut offset = self.offset.clone();
        let mut strides = self.strides.clone();
        match view {
            Op::Reshape => strides = self.reshaped_strides(shape)?,
            Op::Permute(order) => strides = order.iter().map(|&a| strides[a].clone()).collect(),
            Op::Broadcast => {
                let axes = strides.iter_mut().zip(&self.shape);
                (axes.filter(|(_, size)| size.is_one())).for_each(|(s, _)| *s = Dim::ZERO);
            }
            Op::Slice { axis, start, step } => {
                offset = offset + start * &strides[*axis];
                strides[*axis] = &strides[*axis] * *step;
            }
            _ => return None,
        }
        Some(Self {
            offset,
            shape: shape.to_vec(),
            strides,
        })
    }

    /// Whether a kernel can read this layout, for all values of the symbols.
    pub(crate) fn allows(&self, access: Access) -> bool {
        let last = self.shape.len().saturating_sub(1);
        let packed = |runs: Vec<Run>| runs.len() <= 1 && runs.iter().all(|r| r.stride.is_one());
        match access {
            Access::Strided => true,
            Access::Lines => packed(self.runs(last..self.shape.len())),
            Access::Rows => {
                let rows = self.runs(0..last);
                self.allows(Access::Lines)
                    && rows.len() <= 1
                    && rows.iter().all(|run| run.stride != Dim::ZERO)
            }
            Access::Dense => packed(self.runs(0..self.shape.len())),
        }
    }

    /// The concrete layout. `None` if a number is negative, which the guards rule out.
    pub(crate) fn evaluate(&self, symbols: &[i64]) -> Option<Layout<usize>> {
        let value = |dim: &Dim| usize::try_from(dim.evaluate(symbols)).ok();
        Some(Layout {
            offset: value(&self.offset)?,
            shape: self.shape.iter().map(value).collect::<Option<_>>()?,
            strides: self.strides.iter().map(value).collect::<Option<_>>()?,
        })
    }

    /// Merges neighbouring axes that step through memory as one axis would.
    fn runs(&self, axes: std::ops::Range<usize>) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for axis in axes.filter(|&axis| !self.shape[axis].is_one()) {
            let (size, stride) = (self.shape[axis].clone(), self.strides[axis].clone());
            match runs.last_mut() {
                Some(run) if run.stride == &size * &stride => {
                    let size = size * &run.size;
                    *run = Run { size, stride };
                }
                _ => runs.push(Run { size, stride }),
            }
        }
        runs
    }

    /// Splits each run into new axes. It fails if a new axis would span two runs.
    fn reshaped_strides(&self, shape: &[Dim]) -> Option<Vec<Dim>> {
        let mut runs = self.runs(0..self.shape.len());
        let last = runs.pop().map_or(Dim::ONE, |run| run.stride);

        let mut strides = Vec::new();
        for run in runs {
            let rest = &shape[strides.len()..];
            let taken = (1..=rest.len()).find(|&n| Dim::product(&rest[..n]) == run.size)?;
            strides.extend(dense_strides(&rest[..taken], run.stride));
        }
        strides.extend(dense_strides(&shape[strides.len()..], last));
        Some(strides)
    }
}

impl Layout<usize> {
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The position after the last element. It saturates, and is 0 if there is no element.
    pub fn end(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        (self.shape.iter().zip(&self.strides))
            .map(|(size, stride)| (size - 1).saturating_mul(*stride))
            .fold(self.offset.saturating_add(1), usize::saturating_add)
    }
}

struct Run {
    size: Dim,
    stride: Dim,
}

fn dense_strides(shape: &[Dim], innermost: Dim) -> Vec<Dim> {
    let mut strides = vec![innermost; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = &strides[axis] * &shape[axis];
    }
    strides
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dims(sizes: &[i64]) -> Vec<Dim> {
        sizes.iter().map(|&size| size.into()).collect()
    }

    #[test]
    fn a_reshape_is_a_view_unless_it_joins_axes_that_lie_apart() {
        let order = Op::Permute(vec![2, 0, 1]);
        let permuted = Layout::dense(&dims(&[2, 3, 4])).through(&order, &dims(&[4, 2, 3]));
        let strides = |shape| {
            let reshaped = permuted.as_ref()?.through(&Op::Reshape, &dims(shape))?;
            Some(reshaped.strides)
        };

        assert_eq!(strides(&[2, 2, 6]), Some(dims(&[2, 1, 4])));
        assert_eq!(strides(&[4, 3, 2]), Some(dims(&[1, 8, 4])));
        assert_eq!(strides(&[8, 3]), None);
    }

    #[test]
    fn a_slice_of_columns_has_rows_but_is_not_dense() {
        let (axis, start, step) = (2, Dim::new(4), 1);
        let slice = Op::Slice { axis, start, step };
        let layout = Layout::dense(&dims(&[2, 3, 8])).through(&slice, &dims(&[2, 3, 4]));
        let allows = |access| layout.as_ref().unwrap().allows(access);
        assert!(allows(Access::Rows) && !allows(Access::Dense));
    }
}
