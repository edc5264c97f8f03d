//! How a kernel goes through strided views of one shape.

use std::ops::Range;

use pteron_compiler::Layout;
use pteron_graph::Dim;

use crate::params::{Divisor, Field, Words};

/// Some of the views' axes, merged wherever all of them step through memory as one axis would. It
/// holds for every value of the symbols, so a kernel can be compiled for its rank.
#[derive(Clone)]
pub(crate) struct Axes {
    /// Outermost first.
    runs: Vec<Vec<usize>>,
    views: usize,
}

impl Axes {
    /// The layouts have the same sizes on these axes.
    pub(crate) fn new(layouts: &[&Layout<Dim>], axes: Range<usize>) -> Self {
        let shape = &layouts[0].shape;
        let follows = |outer: usize, axis: usize| {
            (layouts.iter()).all(|view| view.strides[outer] == &view.strides[axis] * &shape[axis])
        };

        let mut runs: Vec<Vec<usize>> = Vec::new();
        for axis in axes.filter(|&axis| !shape[axis].is_one()) {
            match runs.last_mut() {
                Some(run) if follows(run[run.len() - 1], axis) => run.push(axis),
                _ => runs.push(vec![axis]),
            }
        }
        let views = layouts.len();
        Self { runs, views }
    }

    pub(crate) fn whole(layouts: &[&Layout<Dim>]) -> Self {
        Self::new(layouts, 0..layouts[0].shape.len())
    }

    /// For a kernel whose caller makes its own [`Walk::line`].
    pub(crate) fn line(views: usize) -> Self {
        let runs = Vec::new();
        Self { runs, views }
    }

    pub(crate) fn views(&self) -> usize {
        self.views
    }

    pub(crate) fn rank(&self) -> usize {
        self.runs.len().max(1)
    }

    /// A view's layout over the merged axes.
    pub(crate) fn merged(&self, layout: &Layout<Dim>) -> Layout<Dim> {
        let size = |run: &Vec<usize>| Dim::product(run.iter().map(|&axis| &layout.shape[axis]));
        let stride = |run: &Vec<usize>| layout.strides[run[run.len() - 1]].clone();
        Layout {
            offset: layout.offset.clone(),
            shape: self.runs.iter().map(size).collect(),
            strides: self.runs.iter().map(stride).collect(),
        }
    }

    pub(crate) fn walk(&self, layouts: &[&Layout<usize>]) -> Walk {
        if self.runs.is_empty() {
            return Walk::line(1, &vec![0; self.views]);
        }
        let size = |run: &Vec<usize>| run.iter().map(|&axis| layouts[0].shape[axis]).product();
        let strides = layouts
            .iter()
            .flat_map(|view| (self.runs.iter()).map(|run| view.strides[run[run.len() - 1]]));
        Walk {
            sizes: self.runs.iter().map(size).collect(),
            strides: strides.collect(),
        }
    }
}

/// [`Axes`] at the sizes of one call. Its type goes into the source through `Template::walk`.
#[derive(Clone)]
pub(crate) struct Walk {
    sizes: Vec<usize>,
    /// View by view.
    strides: Vec<usize>,
}

impl Walk {
    /// One axis, with each view's stride.
    pub(crate) fn line(size: usize, strides: &[usize]) -> Self {
        let (sizes, strides) = (vec![size], strides.to_vec());
        Self { sizes, strides }
    }

    pub(crate) fn count(&self) -> usize {
        self.sizes.iter().product()
    }

    /// Each view's stride, if there is but one axis.
    pub(crate) fn as_line(&self) -> Option<&[usize]> {
        (self.sizes.len() == 1).then_some(&self.strides)
    }
}

impl Field for Walk {
    fn declare(name: &str) -> String {
        format!("{name}_t {name};")
    }

    fn write(&self, words: &mut Words) {
        (self.sizes.iter()).for_each(|&size| Divisor(size).write(words));
        (self.strides.iter()).for_each(|stride| stride.write(words));
    }
}
