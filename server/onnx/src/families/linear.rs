//! Matrix products.

use pteron_aten::fragments::{scaled, widen, with_bias};
use pteron_graph::{Builder, Condition, Dim, Error, MAX_RANK, Reduction, Result, Value};

use super::family;
use crate::call::Call;

family! {
    "Einsum" => einsum,
    "Gemm" => gemm,
    "MatMul" => matmul,
}

fn matmul(g: &mut Builder, call: &Call) -> Result<Value> {
    product(g, call.inputs()?)
}

/// NumPy's `matmul`: a vector is a row on the left and a column on the right.
pub(super) fn product(g: &mut Builder, [a, b]: [Value; 2]) -> Result<Value> {
    if g.rank(b) == 1 {
        let column = g.unsqueeze(b, 1)?;
        let y = product(g, [a, column])?;
        return g.squeeze(y, &[g.rank(y) - 1]);
    }
    if g.rank(a) == 1 {
        let row = g.unsqueeze(a, 0)?;
        let y = g.matmul(row, b)?;
        return g.squeeze(y, &[g.rank(y) - 2]);
    }
    g.matmul(a, b)
}

/// `alpha * a @ b`, with each operand transposed if its attribute says so
pub(super) fn scaled_product(g: &mut Builder, call: &Call, mut pair: [Value; 2]) -> Result<Value> {
    for (x, name) in pair.iter_mut().zip(["transA", "transB"]) {
        if call.flag(name)? && g.rank(*x) >= 2 {
            *x = g.transpose(*x, g.rank(*x) - 2, g.rank(*x) - 1)?;
        }
    }
    let y = product(g, pair)?;
    scaled(g, y, call.float("alpha", 1.0)?.into())
}

pub(super) fn gemm(g: &mut Builder, call: &Call) -> Result<Value> {
    let ([a, b], beta) = (call.inputs()?, call.float("beta", 1.0)?);
    let rows = widen(g, a)?;
    let y = scaled_product(g, call, [rows, b])?;
    let bias = call.optional(2)?.filter(|_| beta != 0.0);
    let bias = bias.map(|bias| widen(g, bias).and_then(|bias| scaled(g, bias, beta.into())));
    let y = with_bias(g, y, bias.transpose()?)?;
    g.cast(y, g.dtype(a))
}

/// A letter, or for an axis under an ellipsis, a number below any letter that is the same in all operands.
type Label = u8;

/// A tensor with a distinct label for each axis.
struct Labelled {
    x: Value,
    labels: Vec<Label>,
}

/// Contracts the operands from left to right, each pair as one matrix product.
fn einsum(g: &mut Builder, call: &Call) -> Result<Value> {
    let (inputs, equation) = (
        call.variadic()?,
        call.required::<&str>("equation")?.replace(' ', ""),
    );
    let (left, right) =
        (equation.split_once("->")).map_or((&equation[..], None), |(l, r)| (l, Some(r)));
    let terms: Vec<_> = left.split(',').collect();
    let misfit = || Error::invalid(format!("the equation {equation:?} does not fit the inputs"));
    if terms.len() != inputs.len() || terms.len() > MAX_RANK {
        return Err(misfit());
    }

    let spelled = terms.iter().zip(&inputs).map(|(term, &x)| {
        let under_ellipsis = g.rank(x).checked_sub(term.replace("...", "").len())?;
        labels(term, under_ellipsis).filter(|labels| labels.len() == g.rank(x))
    });
    let spelled: Vec<_> = spelled.collect::<Option<_>>().ok_or_else(misfit)?;
    let mut all = spelled.concat();
    all.sort_unstable();
    let runs = all.chunk_by(|a, b| a == b);
    let unlettered = runs
        .clone()
        .filter(|run| !run[0].is_ascii_alphabetic())
        .count();
    let output = match right {
        Some(term) => labels(term, unlettered).ok_or_else(misfit)?,
        None => {
            let kept = runs.filter(|run| run.len() == 1 || !run[0].is_ascii_alphabetic());
            kept.map(|run| run[0]).collect()
        }
    };

    let mut total = None;
    for (position, (&x, labels)) in inputs.iter().zip(&spelled).enumerate() {
        let needed = [&output[..], &spelled[position + 1..].concat()].concat();
        let operand = diagonals(g, x, labels)?;
        total = Some(match total {
            Some(total) => contract(g, total, operand, &needed)?,
            None => operand.summed(g, &needed)?,
        });
    }
    let total = total.filter(|total: &Labelled| total.labels.len() == output.len());
    let total = total.ok_or_else(misfit)?;
    g.permute(total.x, &total.axes(&output))
}

fn labels(term: &str, under_ellipsis: usize) -> Option<Vec<Label>> {
    let (before, after, count) =
        (term.split_once("...")).map_or((term, "", 0), |(b, a)| (b, a, under_ellipsis));
    let are_letters = before
        .bytes()
        .chain(after.bytes())
        .all(|c| c.is_ascii_alphabetic());
    let numbered = (MAX_RANK - count..MAX_RANK).map(|label| label as Label);
    are_letters.then(|| {
        before
            .bytes()
            .chain(numbered)
            .chain(after.bytes())
            .collect()
    })
}

/// Takes the diagonal of axes that have one label.
fn diagonals(g: &mut Builder, mut x: Value, spelled: &[Label]) -> Result<Labelled> {
    let (mut labels, mut shape, mut places) = (Vec::new(), Vec::<Dim>::new(), Vec::new());
    for (label, size) in spelled.iter().zip(g.shape(x)) {
        let place = labels.iter().position(|known| known == label);
        places.push(place.unwrap_or(labels.len()));
        match place {
            Some(place) => g.require(Condition::eq(&shape[place], size), "a label has one size")?,
            None => {
                labels.push(*label);
                shape.push(size);
            }
        }
    }
    if labels.len() < spelled.len() {
        let indices = places.into_iter().map(|place| g.positions(&shape, place));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        x = g.gather(x, &indices, false)?;
    }
    Ok(Labelled { x, labels })
}

impl Labelled {
    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        let axis = |label| self.labels.iter().position(|own| own == label);
        labels.iter().filter_map(axis).collect()
    }

    fn sizes(&self, g: &Builder, labels: &[Label]) -> Vec<Dim> {
        let shape = g.shape(self.x);
        self.axes(labels)
            .into_iter()
            .map(|axis| shape[axis].clone())
            .collect()
    }

    /// Sums over each axis whose label is not needed.
    fn summed(self, g: &mut Builder, needed: &[Label]) -> Result<Self> {
        let (labels, others): (Vec<_>, Vec<_>) =
            self.labels.iter().partition(|x| needed.contains(x));
        let axes = self.axes(&others);
        let sum = g.reduce(Reduction::Sum, self.x, &axes)?;
        let x = g.squeeze(sum, &axes)?;
        Ok(Self { x, labels })
    }

    /// `[batch.., rows, columns]`
    fn matrices(&self, g: &mut Builder, [batch, rows, columns]: [&[Label]; 3]) -> Result<Value> {
        let mut shape = self.sizes(g, batch);
        shape.extend([
            g.count(&self.sizes(g, rows))?,
            g.count(&self.sizes(g, columns))?,
        ]);
        let ordered = g.permute(self.x, &self.axes(&[batch, rows, columns].concat()))?;
        g.reshape_unchecked(ordered, &shape)
    }
}

/// The summed labels that have size 1 in only one of two operands.
fn stretched(g: &mut Builder, [a, b]: [&Labelled; 2], needed: &[Label]) -> Result<Vec<Label>> {
    let mut found = Vec::new();
    let is_summed = |label: &&Label| b.labels.contains(label) && !needed.contains(label);
    for &label in a.labels.iter().filter(is_summed) {
        let [left, right] = [a, b].map(|x| x.sizes(g, &[label]).remove(0));
        if g.expects(Condition::eq(&left, &right)) {
            continue;
        }
        if !g.holds(Condition::eq(&left, 1)) && !g.holds(Condition::eq(&right, 1)) {
            g.require(Condition::eq(left, right), "a summed label has one size")?;
        }
        found.push(label);
    }
    Ok(found)
}

fn contract(g: &mut Builder, a: Labelled, b: Labelled, needed: &[Label]) -> Result<Labelled> {
    // What is the same along a label is a factor of the other's sum over it.
    let (stretched, mut kept) = (stretched(g, [&a, &b], needed)?, a.labels.clone());
    kept.retain(|label| !stretched.contains(label));
    let a = a.summed(g, &kept)?;
    let b = b.summed(g, &[needed, &a.labels].concat())?;
    let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|x| b.labels.contains(x));
    let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|x| needed.contains(x));
    let columns: Vec<_> = (b.labels.iter().copied())
        .filter(|x| !shared.contains(x))
        .collect();

    let left = a.matrices(g, [&batch, &rows, &inner])?;
    let right = b.matrices(g, [&batch, &inner, &columns])?;
    let y = g.matmul(left, right)?;
    let shape = [
        &g.shape(y)[..batch.len()],
        &a.sizes(g, &rows),
        &b.sizes(g, &columns),
    ]
    .concat();
    Ok(Labelled {
        x: g.reshape_unchecked(y, &shape)?,
        labels: [batch, rows, columns].concat(),
    })
}
