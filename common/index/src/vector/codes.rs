//! Vectors as 8-bit codes, each with a bound on what that lost. So a rough distance says how rough it is.

use super::Metric;
use super::kernels::{KERNELS, Line, prefetch};
use super::metric::product;

/// Of a vector's length: covers the rounding of 32-bit sums, in rough and in true distances.
const ROUNDING: f32 = 1e-3;

/// Brings vectors to where codes hold them best: around zero, and no longer than 1 in any dimension.
pub(super) struct Frame {
    pub metric: Metric,
    pub centre: Vec<f64>,
    pub unit: f64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub scale: f32,
    /// The square of the length of the codes times the scale.
    pub square: f32,
}

pub(super) struct Coded {
    pub lines: Vec<Line>,
    pub size: Size,
    pub error: f32,
}

impl Frame {
    pub fn fitting<'a>(metric: Metric, dimensions: usize, vectors: impl Iterator<Item = &'a [f32]> + Clone) -> Self {
        let mut frame = Self { metric, centre: vec![0.0; dimensions], unit: 1.0 };
        // A shift would change products.
        if metric != Metric::Dot {
            let (mut sums, count) = (frame.centre.clone(), vectors.clone().count().max(1) as f64);
            vectors
                .clone()
                .for_each(|vector| frame.placed(vector).zip(&mut sums).for_each(|(value, sum)| *sum += value));
            frame.centre = sums.into_iter().map(|sum| sum / count).collect();
        }
        let widest = vectors.flat_map(|vector| frame.placed(vector)).fold(0.0, |widest, value| value.abs().max(widest));
        Self { unit: if widest > 0.0 { widest } else { 1.0 }, ..frame }
    }

    fn placed<'a>(&'a self, vector: &'a [f32]) -> impl Iterator<Item = f64> + 'a {
        let stretch = if self.metric == Metric::Cosine { product(vector, vector).sqrt().recip() } else { 1.0 };
        let shrink = self.unit.recip();
        vector.iter().zip(&self.centre).map(move |(value, centre)| (f64::from(*value) * stretch - centre) * shrink)
    }

    /// Whether the vector has no direction, where only its direction counts.
    pub fn is_void(&self, vector: &[f32]) -> bool {
        self.metric == Metric::Cosine && vector.iter().all(|value| *value == 0.0)
    }

    /// `None` if it is void, or so far out that rough distances would overflow.
    pub fn encode(&self, vector: &[f32]) -> Option<Coded> {
        let mut values: Vec<_> = self.placed(vector).map(|value| value as f32).collect();
        let widest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max()?);
        if !(0.0..1e12).contains(&widest) {
            return None;
        }
        let (scale, mut lines) = (widest.max(1e-30) / 127.0, vec![Line([0; 64]); values.len().div_ceil(64)]);
        let steps = scale.recip();
        for (values, line) in values.chunks_mut(64).zip(&mut lines) {
            for (value, code) in values.iter_mut().zip(&mut line.0) {
                *code = (*value * steps + 0.5f32.copysign(*value)) as i8;
                *value -= f32::from(*code) * scale;
            }
        }
        let size = Size::of(&lines, scale);
        let fixed = if self.metric == Metric::Cosine { (f64::from(ROUNDING) / self.unit) as f32 } else { 1e-18 };
        Some(Coded {
            error: KERNELS.product(&values, &values).sqrt() + ROUNDING * size.square.sqrt() + fixed,
            lines,
            size,
        })
    }
}

impl Size {
    pub fn of(lines: &[Line], scale: f32) -> Self {
        let mut square = [0];
        KERNELS.dots(lines, lines, &[0], &mut square);
        Self { scale, square: square[0] as f32 * scale * scale }
    }
}

/// The codes of all rows.
pub(super) struct Codes {
    pub lines: Vec<Line>,
    pub lines_each: usize,
    pub sizes: Vec<Size>,
    pub errors: Vec<f32>,
    pub worst_error: f32,
}

impl Codes {
    pub fn of_row(&self, row: u32) -> &[Line] {
        &self.lines[row as usize * self.lines_each..][..self.lines_each]
    }

    pub fn coded(&self, row: u32) -> Coded {
        Coded { lines: self.of_row(row).into(), size: self.sizes[row as usize], error: self.errors[row as usize] }
    }
}

/// Measures rows from one query, by their codes.
pub(super) struct Ruler<'a> {
    pub codes: &'a Codes,
    pub query: &'a Coded,
    pub is_dot: bool,
}

impl Ruler<'_> {
    pub const AT_ONCE: usize = 64;

    /// Calls `found` with each of up to [`Self::AT_ONCE`] rows, and a number that orders them by rough distance.
    #[inline]
    pub fn measure(&self, rows: &[u32], mut found: impl FnMut(u32, f32)) {
        let (mut dots, own) = ([0; Self::AT_ONCE], self.query.size);
        rows.iter().for_each(|row| prefetch(&self.codes.sizes[*row as usize]));
        KERNELS.dots(&self.query.lines, &self.codes.lines, rows, &mut dots);
        for (row, dot) in rows.iter().zip(dots) {
            let size = self.codes.sizes[*row as usize];
            let product = own.scale * size.scale * dot as f32;
            found(*row, if self.is_dot { -product } else { own.square + size.square - 2.0 * product });
        }
    }

    /// The most that a row can measure if its distance, less this share of its error, is within the limit.
    pub fn farthest_within(&self, limit: f32, caution: f32) -> f32 {
        if self.is_dot {
            f32::INFINITY
        } else {
            (limit + caution * (self.query.error + self.codes.worst_error)).powi(2) * (1.0 + ROUNDING)
        }
    }

    /// The rough distance for that number, and the most that it can be off, on a scale that orders as true ones do.
    #[inline]
    pub fn spread(&self, row: u32, measured: f32) -> (f32, f32) {
        let (own, error) = (self.query.error, self.codes.errors[row as usize]);
        match self.is_dot {
            true => (
                measured,
                (self.query.size.square.sqrt() + own) * error + own * self.codes.sizes[row as usize].square.sqrt(),
            ),
            false => (measured.max(0.0).sqrt(), own + error),
        }
    }
}
