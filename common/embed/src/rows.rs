//! BERT's steps between its matrix products, each in one pass over the tokens' rows.
//!
//! candle takes several passes for each, with a scalar `exp` and `erf`. These loops have no call and no branch, so the
//! compiler makes vector instructions of them, and `pulp` picks the widest that the processor has.

use pulp::Arch;
use serde::Deserialize;

const LANES: usize = 16;
type Lanes = [f32; LANES];

/// Within 3e-7 of the true value, as a share of it, from -87 to 87. Outside that range it stays at its ends.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding it rounds to a whole number, which is then in the sum's lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The first has so few digits that its product with a whole number is exact.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 87.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let doublings = shifted - ROUNDER;
    let r = x - doublings * LN_2[0] - doublings * LN_2[1];
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r / 720.0)))));
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// The share of the normal distribution below `x`, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn normal_below(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    0.5 + (0.5 - 0.5 * series * exp(-z * z)).copysign(x)
}

#[inline(always)]
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let ((whole, rest), mut sums) = (values.as_chunks::<LANES>(), [0.0; LANES]);
    for values in whole {
        add_times(&mut sums, 1.0, &values.map(&term));
    }
    sums.iter().sum::<f32>() + rest.iter().map(|value| term(*value)).sum::<f32>()
}

#[inline(always)]
fn add_times(sums: &mut Lanes, factor: f32, values: &Lanes) {
    for lane in 0..LANES {
        sums[lane] += factor * values[lane];
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    Gelu,
    #[serde(rename = "gelu_new", alias = "gelu_pytorch_tanh")]
    GeluByTanh,
    Relu,
}

/// Replaces each value by `then` of it and its column's bias.
#[inline(always)]
fn biased(rows: &mut [f32], bias: &[f32], then: impl Fn(f32) -> f32) {
    for row in rows.chunks_exact_mut(bias.len()) {
        for (value, bias) in row.iter_mut().zip(bias) {
            *value = then(*value + bias);
        }
    }
}

pub(crate) fn activate(rows: &mut [f32], bias: &[f32], activation: Option<Activation>) {
    Arch::new().dispatch(
        #[inline(always)]
        || match activation {
            None => biased(rows, bias, |x| x),
            Some(Activation::Relu) => biased(rows, bias, |x| x.max(0.0)),
            Some(Activation::Gelu) => biased(
                rows,
                bias,
                #[inline(always)]
                |x| x * normal_below(x),
            ),
            Some(Activation::GeluByTanh) => biased(
                rows,
                bias,
                #[inline(always)]
                |x| x / (1.0 + exp(-1.595_769 * (x + 0.044_715 * x * x * x))),
            ),
        },
    );
}

pub(crate) struct Norm {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    /// Adds `other` to the rows, and normalizes each.
    pub fn of_sum(&self, rows: &mut [f32], other: &[f32]) {
        let width = self.scale.len();
        Arch::new().dispatch(
            #[inline(always)]
            || {
                for (row, other) in rows.chunks_exact_mut(width).zip(other.chunks_exact(width)) {
                    for (value, other) in row.iter_mut().zip(other) {
                        *value += other;
                    }
                    let mean = sum(row, |value| value) / width as f32;
                    let variance = sum(row, |value| (value - mean) * (value - mean)) / width as f32;
                    let factor = (variance + self.epsilon).sqrt().recip();
                    for ((value, scale), shift) in row.iter_mut().zip(&self.scale).zip(&self.shift) {
                        *value = (*value - mean) * factor * scale + shift;
                    }
                }
            },
        );
    }
}

/// Self-attention within one text. Each of the rows has a token's queries, keys and values, each `width` wide.
pub(crate) fn attend(rows: &[f32], width: usize, heads: usize, out: &mut [f32]) {
    let (tokens, size) = (rows.len() / (3 * width), width / heads);
    // Keys lie by sixteen tokens and then by dimension; values by sixteen dimensions and then by token.
    let mut keys = vec![[0.0; LANES]; tokens.div_ceil(LANES) * size];
    let mut values = vec![[0.0; LANES]; size.div_ceil(LANES) * tokens];
    let mut weights = vec![[0.0; LANES]; tokens.div_ceil(LANES)];
    Arch::new().dispatch(
        #[inline(always)]
        || {
            for first in (0..width).step_by(size) {
                for (token, row) in rows.chunks_exact(3 * width).enumerate() {
                    for place in 0..size {
                        keys[token / LANES * size + place][token % LANES] = row[width + first + place];
                        values[place / LANES * tokens + token][place % LANES] = row[2 * width + first + place];
                    }
                }
                for (row, out) in rows.chunks_exact(3 * width).zip(out.chunks_exact_mut(width)) {
                    for (weights, keys) in weights.iter_mut().zip(keys.chunks_exact(size)) {
                        *weights = combined(&row[first..][..size], keys);
                    }
                    let factor = softmax(&mut weights, tokens, (size as f32).sqrt().recip());
                    for (out, values) in out[first..][..size].chunks_mut(LANES).zip(values.chunks_exact(tokens)) {
                        let mixed = combined(&weights.as_flattened()[..tokens], values);
                        out.copy_from_slice(&mixed.map(|value| value * factor)[..out.len()]);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn combined(factors: &[f32], rows: &[Lanes]) -> Lanes {
    let mut sums = [0.0; LANES];
    for (factor, row) in factors.iter().zip(rows) {
        add_times(&mut sums, *factor, row);
    }
    sums
}

/// Of the first `count` scores, times `scale`. Returns the factor that makes their sum 1.
#[inline(always)]
fn softmax(scores: &mut [Lanes], count: usize, scale: f32) -> f32 {
    let most = scores.as_flattened()[..count].iter().fold(f32::MIN, |most, score| score.max(most));
    for lanes in scores.iter_mut() {
        for score in lanes {
            *score = exp((*score - most) * scale);
        }
    }
    sum(&scores.as_flattened()[..count], |weight| weight).recip()
}

#[cfg(test)]
mod tests {
    use candle_core::{D, Device, Tensor};

    use super::*;

    fn values(count: usize, spread: f32) -> Vec<f32> {
        Vec::from_iter((0..count).map(|place| (place as f32 * 12.9898).sin() * spread))
    }

    fn matrix(values: &[f32], width: usize) -> Tensor {
        Tensor::from_slice(values, (values.len() / width, width), &Device::Cpu).unwrap()
    }

    fn assert_close(ours: &[f32], candles: Tensor) {
        let candles: Vec<f32> = candles.flatten_all().unwrap().to_vec1().unwrap();
        assert_eq!(ours.len(), candles.len());
        ours.iter().zip(candles).for_each(|(ours, its)| assert!((ours - its).abs() < 2e-5, "{ours} is not {its}"));
    }

    #[test]
    fn activations_are_those_of_candle() {
        let given = [values(990, 9.0), vec![0.0, -0.0, 1e-9, -1e-9, 100.0, -100.0, 1e4, -1e4, 1e9, -1e9]].concat();
        let all = matrix(&given, 50);
        for (activation, expected) in
            [(Activation::Gelu, all.gelu_erf()), (Activation::GeluByTanh, all.gelu()), (Activation::Relu, all.relu())]
        {
            let mut rows = given.clone();
            activate(&mut rows, &[0.0; 50], Some(activation));
            assert_close(&rows, expected.unwrap());
        }
    }

    #[test]
    fn attention_is_that_of_candle_at_any_length_and_width() -> candle_core::Result<()> {
        for (tokens, heads, size) in [(1, 1, 1), (5, 3, 26), (16, 2, 32), (37, 4, 8)] {
            let (width, rows) = (heads * size, values(3 * tokens * heads * size, 3.0));
            let all =
                matrix(&rows, 3 * width).reshape((tokens, 3, heads, size))?.permute((1, 2, 0, 3))?.contiguous()?;
            let scores = (all.get(0)?.matmul(&all.get(1)?.t()?)? / (size as f64).sqrt())?;
            let expected = candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&all.get(2)?)?;
            let mut out = vec![0.0; tokens * width];
            attend(&rows, width, heads, &mut out);
            assert_close(&out, expected.transpose(0, 1)?);
        }
        Ok(())
    }
}
