//! True distances, at full precision.

use super::kernels::KERNELS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Metric {
    Cosine,
    Euclidean,
    /// The negative of the product, so that less is nearer.
    Dot,
}

/// A sum in 32 bits, unless it has overflowed or may have lost its digits to underflow.
fn checked(quick: f32, a: &[f32], b: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    if quick.is_finite() && quick.abs() > 1e-25 {
        return quick.into();
    }
    a.iter().zip(b).map(|(a, b)| term((*a).into(), (*b).into())).sum()
}

pub(super) fn product(a: &[f32], b: &[f32]) -> f64 {
    checked(KERNELS.product(a, b), a, b, |a, b| a * b)
}

impl Metric {
    pub const ALL: [Self; 3] = [Self::Cosine, Self::Euclidean, Self::Dot];

    pub fn word(self) -> &'static str {
        match self {
            Self::Cosine => "cosine",
            Self::Euclidean => "euclidean",
            Self::Dot => "dot",
        }
    }

    pub fn named(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|metric| metric.word() == word)
    }

    /// The distance from `a` to any vector of its length. By cosine, a zero vector is at 1 from all.
    pub fn from(self, a: &[f32]) -> impl Fn(&[f32]) -> f64 {
        let square = if self == Self::Cosine { product(a, a) } else { 0.0 };
        move |b| match self {
            Self::Euclidean => checked(KERNELS.squared_distance(a, b), a, b, |a, b| (a - b) * (a - b)).sqrt(),
            Self::Dot => 0.0 - product(a, b),
            Self::Cosine => match square * product(b, b) {
                0.0 => 1.0,
                squares => (1.0 - product(a, b) / squares.sqrt()).clamp(0.0, 2.0),
            },
        }
    }
}
