//! Attention of single tokens over their conversations' caches, which lie in pages.
//!
//! Keys lie across the lanes of a vector, so each score is one chain of sums, and so is each column of
//! the result. A token's bits therefore depend on nothing but its own conversation.

use crate::memory::{LINE, SharedMut, assert_dense};
use crate::simd::{Isa, Vector, dispatch, prefetch};
use crate::threads::ThreadGroup;

/// The tokens in a page.
pub const PAGE: usize = 32;

/// The pages whose scores are held at once.
const RUN: usize = 8;

/// The most heads that pass over their keys together.
const HEADS: usize = 3;

/// From `offset * PAGE` on, a page has each group's keys `[depth, PAGE]` and then its values
/// `[PAGE, width]`. Neighbouring heads share a group.
#[derive(Clone, Copy, Debug)]
pub struct PagedAttention {
    pub heads: usize,
    pub groups: usize,
    pub depth: usize,
    pub width: usize,
    pub scale: f32,
    pub offset: usize,
}

impl PagedAttention {
    /// Writes each row's keys and values to its place, and then attends. A place is the conversation's
    /// first page and the token's position. The operands are dense, with a row for each place.
    pub fn run(
        &self,
        places: &[[i64; 2]],
        [q, k, v]: [&[f32]; 3],
        pages: &mut [&mut [f32]],
        out: &mut [f32],
        threads: &ThreadGroup,
    ) {
        let Self {
            heads,
            groups,
            depth,
            width,
            ..
        } = *self;
        let rows = places.len();
        assert_dense("the queries", q, &[rows, heads, depth]);
        assert_dense("the keys", k, &[rows, groups, depth]);
        assert_dense("the values", v, &[rows, groups, width]);
        assert_dense("the output", out, &[rows, heads, width]);
        if out.is_empty() {
            return;
        }
        assert!(
            heads.is_multiple_of(groups),
            "the groups must divide the heads"
        );

        for index in 0..rows * groups {
            let [first, position] = places[index / groups].map(|x| x as usize);
            let page = &mut pages[first + position / PAGE][self.part(index % groups)];
            let ((keys, values), slot) = (page.split_at_mut(depth * PAGE), position % PAGE);
            for (line, &key) in keys.chunks_exact_mut(PAGE).zip(&k[index * depth..]) {
                line[slot] = key;
            }
            values[slot * width..][..width].copy_from_slice(&v[index * width..][..width]);
        }

        let (pages, out, sharing) = (&*pages, SharedMut::new(out), heads / groups);
        let parts = sharing.div_ceil(HEADS);
        threads.for_each(groups * rows * parts, &|task, _| {
            let (group, row, part) = (task / parts / rows, task / parts % rows, task % parts);
            let own = crate::threads::share(sharing, parts, part);
            let [first, position] = places[row].map(|x| x as usize);
            let head = row * heads + group * sharing + own.start;
            let task = Task {
                attention: self,
                q: &q[head * depth..][..own.len() * depth],
                pages: &pages[first..=first + position / PAGE],
                keys: position + 1,
                is_cold: row == 0 || places[row - 1][0] != places[row][0],
                group,
            };
            // SAFETY: these heads of this row lie in the output, and are this task's alone.
            let out = unsafe { out.slice(head * width, own.len() * width) };
            match own.len() {
                1 => dispatch!(|isa| task.run::<_, 1>(isa, out)),
                2 => dispatch!(|isa| task.run::<_, 2>(isa, out)),
                _ => dispatch!(|isa| task.run::<_, 3>(isa, out)),
            }
        });
    }

    /// Where a group's keys and values lie in each page.
    fn part(&self, group: usize) -> std::ops::Range<usize> {
        let len = self.depth + self.width;
        (self.offset + group * len) * PAGE..(self.offset + (group + 1) * len) * PAGE
    }
}

/// A few heads of one token.
struct Task<'a> {
    attention: &'a PagedAttention,
    q: &'a [f32],
    pages: &'a [&'a mut [f32]],
    keys: usize,
    group: usize,
    /// False if the row before has just read the same pages.
    is_cold: bool,
}

type Scores<const H: usize> = [[f32; RUN * PAGE]; H];

impl Task<'_> {
    #[inline(always)]
    fn run<S: Isa, const H: usize>(&self, isa: S, out: &mut [f32]) {
        let width = self.attention.width;
        let mut scores = [[0.0; RUN * PAGE]; H];
        let (mut peaks, mut totals) = ([f32::NEG_INFINITY; H], [0.0; H]);
        out.fill(0.0);

        for first in (0..self.pages.len()).step_by(RUN) {
            let pages = first..self.pages.len().min(first + RUN);
            let keys = (self.keys - first * PAGE).min(RUN * PAGE);
            for page in pages.clone() {
                match const { S::LANES > 8 } {
                    true => self.score::<S, H, 2>(isa, page, &mut scores),
                    false => self.score::<S, H, 4>(isa, page, &mut scores),
                }
            }
            for h in 0..H {
                let scores = &mut scores[h][..pages.len() * PAGE];
                scores[keys..].fill(f32::NEG_INFINITY);
                let (factor, total) = weigh(isa, scores, &mut peaks[h]);
                totals[h] = totals[h] * factor + total;
                out[h * width..][..width]
                    .iter_mut()
                    .for_each(|sum| *sum *= factor);
            }
            for page in pages {
                let mut column = 0;
                while column + 4 * S::LANES <= width {
                    self.gather::<S, H, 4>(isa, page, column, &scores, out);
                    column += 4 * S::LANES;
                }
                while column < width {
                    self.gather::<S, H, 1>(isa, page, column, &scores, out);
                    column += S::LANES;
                }
            }
        }
        for (out, total) in out.chunks_exact_mut(width).zip(totals) {
            out.iter_mut().for_each(|sum| *sum /= total);
        }
    }

    /// The keys and the values in a page.
    #[inline(always)]
    fn page(&self, page: usize) -> (&[f32], &[f32]) {
        self.pages[page][self.attention.part(self.group)].split_at(self.attention.depth * PAGE)
    }

    #[inline(always)]
    fn score<S: Isa, const H: usize, const V: usize>(
        &self,
        isa: S,
        page: usize,
        scores: &mut Scores<H>,
    ) {
        let (depth, (keys, values)) = (self.attention.depth, self.page(page));
        let next = self.page((page + 1).min(self.pages.len() - 1)).0;
        assert!(self.q.len() == H * depth && PAGE.is_multiple_of(V * S::LANES));

        for lane in (0..PAGE).step_by(V * S::LANES) {
            let mut sums = [[isa.splat(0.0); V]; H];
            for d in 0..depth {
                let at = d * PAGE + lane;
                if self.is_cold {
                    for line in 0..(V * S::LANES).div_ceil(LINE) {
                        prefetch(next.as_ptr().wrapping_add(at + line * LINE));
                        prefetch(values.as_ptr().wrapping_add(at + line * LINE));
                    }
                }
                // SAFETY: the keys are `depth` lines of a page, and the queries were just checked.
                unsafe {
                    add(
                        isa,
                        &mut sums,
                        (self.q.as_ptr().add(d), depth),
                        load(isa, keys.as_ptr().add(at)),
                    )
                };
            }
            for h in 0..H {
                for v in 0..V {
                    let at = page % RUN * PAGE + lane + v * S::LANES;
                    (sums[h][v] * self.attention.scale).write(&mut scores[h][at..]);
                }
            }
        }
    }

    /// Adds a page's weighted values to `V` vectors of each head. A single vector may be short.
    #[inline(always)]
    fn gather<S: Isa, const H: usize, const V: usize>(
        &self,
        isa: S,
        page: usize,
        column: usize,
        weights: &Scores<H>,
        out: &mut [f32],
    ) {
        let (width, values) = (self.attention.width, self.page(page).1);
        assert!(V == 1 || column + V * S::LANES <= width);
        let part = |h: usize, v: usize| h * width + column + v * S::LANES..(h + 1) * width;
        let mut sums = [[isa.splat(0.0); V]; H];
        for h in 0..H {
            for v in 0..V {
                sums[h][v] = isa.read(&out[part(h, v)]);
            }
        }

        let weights = weights.as_flattened()[page % RUN * PAGE..].as_ptr();
        for key in 0..PAGE.min(self.keys - page * PAGE) {
            // SAFETY: the values are a page of lines, and each head has a weight for each of them.
            unsafe {
                let line = match V {
                    1 => [isa.read(&values[key * width..][column..width]); V],
                    _ => load(isa, values.as_ptr().add(key * width + column)),
                };
                add(isa, &mut sums, (weights.add(key), RUN * PAGE), line);
            }
        }
        for h in 0..H {
            for v in 0..V {
                sums[h][v].write(&mut out[part(h, v)]);
            }
        }
    }
}

/// Turns scores into weights under a new peak. Gives the factor for earlier weights, and the sum of these.
#[inline(always)]
fn weigh<S: Isa>(isa: S, scores: &mut [f32], peak: &mut f32) -> (f32, f32) {
    let mut highest = isa.splat(*peak);
    for scores in scores.chunks_exact(S::LANES) {
        highest = highest.at_least(isa.read(scores));
    }
    let old = std::mem::replace(peak, highest.largest());
    let base = if *peak == f32::NEG_INFINITY {
        0.0
    } else {
        *peak
    };

    let mut total = isa.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = (isa.read(scores) - base).exp_of_nonpositive();
        weights.write(scores);
        total = total + weights;
    }
    (
        isa.splat(old - base).exp_of_nonpositive().as_slice()[0],
        total.sum(),
    )
}

/// # Safety
/// `from` is readable for `V` vectors.
#[inline(always)]
unsafe fn load<S: Isa, const V: usize>(isa: S, from: *const f32) -> [Vector<S>; V] {
    let mut line = [isa.splat(0.0); V];
    for v in 0..V {
        // SAFETY: the caller's contract.
        line[v] = unsafe { isa.load(from.add(v * S::LANES)) };
    }
    line
}

/// # Safety
/// `factors` is readable for `H` elements that lie `stride` apart.
#[inline(always)]
unsafe fn add<S: Isa, const H: usize, const V: usize>(
    isa: S,
    sums: &mut [[Vector<S>; V]; H],
    (factors, stride): (*const f32, usize),
    line: [Vector<S>; V],
) {
    let mut splats = [isa.splat(0.0); H];
    for h in 0..H {
        // SAFETY: the caller's contract.
        splats[h] = isa.splat(unsafe { *factors.add(h * stride) });
    }
    for v in 0..V {
        for h in 0..H {
            sums[h][v] = splats[h].mul_add(line[v], sums[h][v]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, assert_close, dirty, exact_log_softmax, with_every_group};

    /// Feeds one conversation, `chunk` tokens at a time, into pages that start as NaN.
    fn feed(
        a: &PagedAttention,
        [q, k, v]: [&[f32]; 3],
        chunk: usize,
        threads: &ThreadGroup,
    ) -> Vec<f32> {
        let tokens = q.len() / (a.heads * a.depth);
        let mut pages = vec![dirty(a.part(a.groups).start); 1 + tokens.div_ceil(PAGE)];
        let mut pages: Vec<_> = pages.iter_mut().map(Vec::as_mut_slice).collect();
        let mut out = dirty(tokens * a.heads * a.width);
        for first in (0..tokens).step_by(chunk) {
            let end = tokens.min(first + chunk);
            let places: Vec<_> = (first..end).map(|position| [1, position as i64]).collect();
            let rows = |len: usize| first * (len / tokens)..end * (len / tokens);
            let (operands, rows) = ([q, k, v].map(|x| &x[rows(x.len())]), rows(out.len()));
            a.run(&places, operands, &mut pages, &mut out[rows], threads);
        }
        out
    }

    #[test]
    fn tokens_match_the_definition_however_they_are_fed() {
        let mut random = Random::new();
        with_every_group(|threads| {
            for (tokens, heads, groups, depth, width) in
                [(1, 1, 1, 1, 1), (70, 14, 2, 5, 77), (290, 2, 2, 16, 32)]
            {
                let (scale, offset) = (0.7, 3);
                let a = PagedAttention {
                    heads,
                    groups,
                    depth,
                    width,
                    scale,
                    offset,
                };
                let [q, k, v] = [heads * depth, groups * depth, groups * width]
                    .map(|len| random.values(tokens * len));

                let want = (0..tokens * heads).flat_map(|head| {
                    let key = |t: usize| t * groups + head % heads / (heads / groups);
                    let score = |t| {
                        let pairs = q[head * depth..][..depth].iter().zip(&k[key(t) * depth..]);
                        pairs.map(|(q, k)| f64::from(q * k * scale)).sum()
                    };
                    let logs = exact_log_softmax((0..=head / heads).map(score).collect());
                    let column = |e| {
                        (0..logs.len())
                            .map(|t| logs[t].exp() * f64::from(v[key(t) * width + e]))
                            .sum()
                    };
                    (0..width).map(column).collect::<Vec<f64>>()
                });
                let whole = feed(&a, [&q, &k, &v], tokens, threads);
                assert_close(&whole, want, 1e-5, a);
                assert!(
                    [1, 7]
                        .iter()
                        .all(|&chunk| feed(&a, [&q, &k, &v], chunk, threads) == whole)
                );
            }
        });
    }
}
