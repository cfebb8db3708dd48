//! Vector search. Rows are numbered from 0 in the order in which the builder got them.

mod codes;
mod graph;
mod index;
mod kernels;
mod linking;
mod metric;
mod search;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Float32Type;
pub use index::{Directory, FORMAT, build, bytes_to_build, decode_vector};
pub use kernels::KERNELS;
pub use metric::Metric;
pub use search::{Method, Precision};

/// The vectors of a column of type `vector`.
pub fn each_vector(column: &ArrayRef) -> impl Iterator<Item = Option<&[f32]>> {
    let lists = column.as_fixed_size_list();
    let vectors = lists.values().as_primitive::<Float32Type>().values().chunks(lists.value_length() as usize);
    (0..lists.len()).zip(vectors).map(|(row, vector)| lists.is_valid(row).then_some(vector))
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use roaring::RoaringBitmap;

    use super::*;
    use crate::Best;

    struct Built {
        metric: Metric,
        vectors: Vec<Option<Vec<f32>>>,
        file: Bytes,
        directory: Directory,
    }

    impl Built {
        fn new(metric: Metric, vectors: Vec<Option<Vec<f32>>>) -> Self {
            let (dimensions, borrowed) =
                (vectors.iter().flatten().next().unwrap().len(), Vec::from_iter(vectors.iter().map(Option::as_deref)));
            let file = build(metric, dimensions, &borrowed, 2, &|| false).unwrap();
            let place = FORMAT.locate_directory(&file, "test").unwrap();
            let directory =
                Directory::decode(file.slice(place.start as usize..place.end as usize), place.end, metric, "test")
                    .unwrap();
            Self { metric, vectors, file, directory }
        }

        fn truth(&self, query: &[f32], allowed: &RoaringBitmap) -> Vec<f64> {
            let (distance, mut best) = (self.metric.from(query), Best::new(10, false));
            allowed.iter().for_each(|row| {
                self.vectors[row as usize].iter().for_each(|vector| best.offer(-distance(vector), row))
            });
            best.finish().iter().map(|hit| -hit.score).collect()
        }

        fn search(&self, query: &[f32], allowed: &RoaringBitmap, precision: Precision) -> (Vec<f64>, Method) {
            let ((rows, method), mut vector) = (self.directory.shortlist(query, allowed, 10, precision), Vec::new());
            for row in &rows {
                let place = self.directory.locate(*row);
                decode_vector(&self.file[place.start as usize..place.end as usize], &mut vector);
                assert!(allowed.contains(*row) && Some(&vector) == self.vectors[*row as usize].as_ref());
            }
            (self.truth(query, &rows.into_iter().collect()), method)
        }

        /// Checks exact answers, full answers and recall. Returns how many searches walked.
        fn check(&self, queries: &[Vec<f32>], mut allowed: impl FnMut(&[f32]) -> RoaringBitmap, what: &str) -> usize {
            let (mut found, mut wanted, mut walks) = (0, 0, 0);
            for query in queries {
                let allowed = allowed(query);
                let (truth, (rough, method)) =
                    (self.truth(query, &allowed), self.search(query, &allowed, Precision::Approximate(None)));
                assert_eq!(self.search(query, &allowed, Precision::Exact).0, truth, "{what}");
                assert_eq!(rough.len(), truth.len(), "{what}");
                found += rough.iter().filter(|distance| Some(*distance) <= truth.last()).count();
                (wanted, walks) = (wanted + truth.len(), walks + usize::from(method == Method::Walk));
            }
            assert!(found as f64 >= 0.95 * wanted as f64, "{what}, {:?}: {found} of {wanted}", self.metric);
            walks
        }
    }

    fn around(random: &mut StdRng, centre: &[f32], spread: f32) -> Vec<f32> {
        centre
            .iter()
            .map(|value| value + spread * (0..3).map(|_| random.random_range(-1.0..1.0)).sum::<f32>())
            .collect()
    }

    #[test]
    fn recall_holds_under_random_filters_and_those_that_hide_the_neighbourhood() {
        const ROWS: u32 = 20_000;
        let random = &mut StdRng::seed_from_u64(1);
        for metric in Metric::ALL {
            let centres = Vec::from_iter((0..40).map(|_| around(random, &[0.0; 24], 1.0)));
            let mut points = Vec::from_iter((0..ROWS as usize + 40).map(|row| around(random, &centres[row % 40], 0.6)));
            let queries = points.split_off(ROWS as usize);
            let built = Built::new(metric, points.iter().cloned().map(Some).collect());
            for share in [1.0, 0.5, 0.1, 0.01, 0.001] {
                let walks = built.check(
                    &queries,
                    |_| (0..ROWS).filter(|_| random.random_bool(share)).collect(),
                    &format!("{share} at random"),
                );
                assert!(share < 1.0 || walks > queries.len() / 2, "{metric:?} never walks");
                for hidden in [200, (f64::from(ROWS) * (1.0 - share)) as usize] {
                    let beyond = |query: &[f32]| {
                        let mut rows =
                            Vec::from_iter(points.iter().map(|point| metric.from(query)(point)).zip(0..ROWS));
                        rows.select_nth_unstable_by(hidden, |a, b| a.0.total_cmp(&b.0));
                        rows[hidden..]
                            .iter()
                            .map(|(_, row)| row)
                            .filter(|_| hidden > 200 || random.random_bool(share))
                            .collect()
                    };
                    built.check(&queries, beyond, &format!("{share} beyond the nearest {hidden}"));
                }
            }
        }
    }

    #[test]
    fn a_long_run_of_allowed_rows_is_scanned_whole() {
        let built = Built::new(Metric::Euclidean, (0..70_000).map(|row| Some(vec![(row / 100) as f32])).collect());
        let mut allowed = RoaringBitmap::new();
        allowed.insert_range(0..70_000);
        assert_eq!(built.search(&[3.0], &allowed, Precision::Exact).0, [0.0; 10]);
    }

    #[test]
    fn awkward_vectors_are_found_as_well() {
        type Make = fn(&mut StdRng, usize) -> Vec<f32>;
        let kinds: [(&str, Make); 7] = [
            ("no structure", |random, _| around(random, &[0.0; 100], 1.0)),
            ("copies", |random, row| around(random, &[1.0; 8], if row % 2 == 0 { 0.0 } else { 1.0 })),
            ("all alike", |_, _| vec![3.0, 4.0]),
            ("zeros", |random, row| around(random, &[0.0; 3], (row % 3) as f32)),
            ("far from the origin", |random, row| around(random, &[1e4 * (row % 2) as f32, 60.0], 0.01)),
            ("one dimension", |random, _| around(random, &[0.0], 1.0)),
            ("any size", |random, row| around(random, &[0.0; 5], 10f32.powi(row as i32 % 70 - 35))),
        ];
        let random = &mut StdRng::seed_from_u64(2);
        for (metric, (what, make)) in Metric::ALL.into_iter().flat_map(|metric| kinds.map(|kind| (metric, kind))) {
            let built = Built::new(metric, (0..6000).map(|row| (row % 97 > 0).then(|| make(random, row))).collect());
            built.check(&Vec::from_iter((0..70).map(|row| make(random, row))), |_| (0..6000).collect(), what);
        }
    }
}
