//! The loops over vectors, compiled for each set of instructions and chosen at run time.
//!
//! `unsafe` is needed to call a function that takes for granted what the processor has, and to load its registers.
#![allow(unsafe_code)]

use std::sync::LazyLock;

/// A cache line of codes, each from -127 to 127. A vector's are padded with zeros to whole lines.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C, align(64))]
pub(super) struct Line(pub [i8; 64]);

type Dots = unsafe fn(&[Line], &[Line], &[u32], &mut [i32]);
type Sum = unsafe fn(&[f32], &[f32]) -> f32;

/// Made only by [`Kernels::available`], so its functions are safe to call on this processor.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub name: &'static str,
    dots: Dots,
    product: Sum,
    squared_distance: Sum,
}

pub static KERNELS: LazyLock<Kernels> = LazyLock::new(|| Kernels::available()[0]);

/// The same steps in the same order on every processor, so that a distance has the same bits everywhere.
#[inline(always)]
fn sum(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    const LANES: usize = 32;
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>(), [0.0; LANES]);
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|lane| sums[lane] += term(a[lane], b[lane]));
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| term(*a, *b)).sum();
    let quarter: [f32; 8] =
        std::array::from_fn(|lane| (sums[lane] + sums[lane + 16]) + (sums[lane + 8] + sums[lane + 24]));
    quarter.iter().sum::<f32>() + rest
}

/// Defines the [`Kernels`] of one set of instructions, from its product of two vectors' codes.
macro_rules! kernels {
    ($name:literal, $(#[$features:meta])? $dot:path) => {{
        $(#[$features])?
        fn dots(query: &[Line], codes: &[Line], rows: &[u32], out: &mut [i32]) {
            const AHEAD: usize = 8;
            let width = query.len();
            // Plain loops, since a closure here is not inlined.
            for place in 0..rows.len() + AHEAD {
                if let Some(row) = rows.get(place) {
                    for line in &codes[*row as usize * width..][..width] {
                        prefetch(line);
                    }
                }
                if let Some(place) = place.checked_sub(AHEAD) {
                    out[place] = $dot(query, &codes[rows[place] as usize * width..][..width]);
                }
            }
        }
$(#[$features])?
        fn product(a: &[f32], b: &[f32]) -> f32 {
            sum(a, b, |a, b| a * b)
        }
        $(#[$features])?
        fn squared_distance(a: &[f32], b: &[f32]) -> f32 {
            sum(a, b, |a, b| (a - b) * (a - b))
        }
        Kernels { name: $name, dots, product, squared_distance }
    }};
}

impl Kernels {
    /// Those that this processor can run, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            if is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw") {
                all.push(kernels!(
                    "AVX-512 VNNI",
                    #[target_feature(enable = "avx512vnni,avx512bw")]
                    x86::dot_vnni
                ));
            }
            if is_x86_feature_detected!("avx2") {
                all.push(kernels!(
                    "AVX2",
                    #[target_feature(enable = "avx2")]
                    x86::dot_avx2
                ));
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            all.push(kernels!(
                "NEON",
                #[target_feature(enable = "neon")]
                dot_neon
            ));
        }
        all.push(kernels!("scalar", dot));
        all
    }

    /// The product of the query's codes with those of each of the rows.
    #[inline]
    pub(super) fn dots(&self, query: &[Line], codes: &[Line], rows: &[u32], out: &mut [i32]) {
        // SAFETY: the processor has the function's instructions.
        unsafe { (self.dots)(query, codes, rows, out) }
    }

    pub(super) fn product(&self, a: &[f32], b: &[f32]) -> f32 {
        // SAFETY: as above.
        unsafe { (self.product)(a, b) }
    }

    pub(super) fn squared_distance(&self, a: &[f32], b: &[f32]) -> f32 {
        // SAFETY: as above.
        unsafe { (self.squared_distance)(a, b) }
    }
}

/// Asks for the memory ahead of its use.
#[inline(always)]
pub(super) fn prefetch<T>(_value: &T) {
    // SAFETY: every such processor has SSE, and a prefetch changes nothing that a program can read.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(std::ptr::from_ref(_value).cast());
    }
}

fn dot(a: &[Line], b: &[Line]) -> i32 {
    a.iter().zip(b).flat_map(|(a, b)| a.0.iter().zip(&b.0)).map(|(a, b)| i32::from(*a) * i32::from(*b)).sum()
}

/// These multiply an unsigned byte with a signed one, so the sign of one factor is moved to the other.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::Line;

    #[inline]
    #[target_feature(enable = "avx512vnni,avx512bw")]
    pub fn dot_vnni(a: &[Line], b: &[Line]) -> i32 {
        let (zero, mut sums) = (_mm512_setzero_si512(), _mm512_setzero_si512());
        for (a, b) in a.iter().zip(b) {
            // SAFETY: a line and a register are both 64 bytes of any value.
            let [a, b] = unsafe { transmute::<[Line; 2], [__m512i; 2]>([*a, *b]) };
            sums =
                _mm512_dpbusd_epi32(sums, _mm512_abs_epi8(a), _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), zero, b));
        }
        _mm512_reduce_add_epi32(sums)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn dot_avx2(a: &[Line], b: &[Line]) -> i32 {
        let (ones, mut sums) = (_mm256_set1_epi16(1), _mm256_setzero_si256());
        for (a, b) in a.iter().zip(b) {
            // SAFETY: a line and two registers are both 64 bytes of any value.
            let [a, b] = unsafe { transmute::<[Line; 2], [[__m256i; 2]; 2]>([*a, *b]) };
            for (a, b) in a.into_iter().zip(b) {
                // Two products of codes fit 16 bits.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
                sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, ones));
            }
        }
        // SAFETY: a register is eight such numbers.
        unsafe { transmute::<__m256i, [i32; 8]>(sums) }.into_iter().sum()
    }
}

#[cfg(target_arch = "aarch64")]
#[inline]
#[target_feature(enable = "neon")]
fn dot_neon(a: &[Line], b: &[Line]) -> i32 {
    use std::arch::aarch64::*;
    let mut sums = vdupq_n_s32(0);
    for (a, b) in a.iter().zip(b) {
        // SAFETY: a line and four registers are both 64 bytes of any value.
        let [a, b] = unsafe { std::mem::transmute::<[Line; 2], [[int8x16_t; 4]; 2]>([*a, *b]) };
        for (a, b) in a.into_iter().zip(b) {
            // Two products of codes fit 16 bits.
            sums = vpadalq_s16(sums, vmlal_high_s8(vmull_s8(vget_low_s8(a), vget_low_s8(b)), a, b));
        }
    }
    vaddvq_s32(sums)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn every_kernel_of_this_processor_agrees_with_the_scalar_one() {
        let (random, all) = (&mut StdRng::seed_from_u64(1), Kernels::available());
        let scalar = all[all.len() - 1];
        println!("tested: {:?}", Vec::from_iter(all.iter().map(|kernels| kernels.name)));
        for (kernels, lines) in all.iter().flat_map(|kernels| [1, 2, 7, 250].map(|lines| (kernels, lines))) {
            let mut codes = [vec![Line([127; 64]); lines], vec![Line([-127; 64]); lines]].concat();
            codes.extend((0..6 * lines).map(|_| Line([0; 64].map(|_| random.random_range(-127..=127)))));
            for query in codes.chunks(lines) {
                let (rows, mut products) = ([7, 0, 1, 3, 3, 5], [0; 6]);
                kernels.dots(query, &codes, &rows, &mut products);
                assert_eq!(products, rows.map(|row| dot(query, &codes[row as usize * lines..])), "{}", kernels.name);
            }
            for length in [1, 31, 32, 33, 61 * lines] {
                let [a, b] = [0; 2].map(|_| Vec::from_iter((0..length).map(|_| random.random::<f32>())));
                assert_eq!(kernels.product(&a, &b), scalar.product(&a, &b));
                assert_eq!(kernels.squared_distance(&a, &b), scalar.squared_distance(&a, &b));
                let exact: f64 = a.iter().zip(&b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum();
                assert!((f64::from(kernels.product(&a, &b)) / exact - 1.0).abs() < 1e-5);
            }
        }
    }
}
