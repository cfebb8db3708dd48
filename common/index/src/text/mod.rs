//! Text search. Rows are numbered from 0 in the order in which the builder got them.

mod analyzer;
mod index;
mod matching;
mod postings;
mod query;
mod scoring;
mod snippet;

use std::sync::Arc;

pub use analyzer::Analyzer;
pub use index::{Builder, Directory, FORMAT, InMemory, Place};
pub use postings::List;
pub use query::Query;
use roaring::RoaringBitmap;
pub use scoring::{Scorer, Tally};
pub use snippet::snippets;

/// All that an index holds on one query.
pub struct Found {
    pub directory: Arc<Directory>,
    /// For each of the query's terms.
    pub lists: Vec<List>,
}

impl Found {
    pub fn all_rows(&self) -> RoaringBitmap {
        let mut rows = RoaringBitmap::new();
        rows.insert_range(0..self.directory.lengths.len() as u32);
        rows
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Best;

    /// A few words are common, and most are rare.
    fn words(random: &mut StdRng, most: usize) -> Vec<String> {
        (0..random.random_range(0..=most)).map(|_| format!("w{}", 500f64.powf(random.random()) as u32)).collect()
    }

    fn by_the_formula(rows: &[Option<Vec<String>>], allowed: &RoaringBitmap, terms: &[String]) -> Vec<f64> {
        let counted: Vec<_> = allowed.iter().filter_map(|row| rows[row as usize].as_ref()).collect();
        let (total, mut scores) = (counted.len() as f64, vec![0.0; rows.len()]);
        let mean = counted.iter().map(|row| row.len()).sum::<usize>() as f64 / total;
        for term in terms {
            let having = counted.iter().filter(|row| row.contains(term)).count() as f64;
            for (row, words) in allowed.iter().filter_map(|row| Some((row, rows[row as usize].as_ref()?))) {
                let tf = words.iter().filter(|word| *word == term).count() as f64;
                scores[row as usize] += (1.0 + (total - having + 0.5) / (having + 0.5)).ln() * tf * 2.2
                    / (tf + 1.2 * (0.25 + 0.75 * words.len() as f64 / mean));
            }
        }
        scores
    }

    #[test]
    fn scores_best_rows_and_matches_are_those_of_a_direct_computation() {
        let (random, analyzer) = (&mut StdRng::seed_from_u64(1), Arc::new(Analyzer::default()));
        let rows: Vec<_> = (0..20_000).map(|_| random.random_bool(0.97).then(|| words(random, 14))).collect();
        let mut builder = Builder::new(analyzer.clone(), None);
        rows.iter().for_each(|row| builder.push(row.as_ref().map(|words| words.join(" ")).as_deref()));
        let index = builder.in_memory();
        for round in 0..150 {
            let share = [1.0, 0.999, 0.7, 0.1, 0.002][round % 5];
            let allowed: RoaringBitmap = (0..rows.len() as u32).filter(|_| random.random_bool(share)).collect();
            let (asked, count) = (words(random, 2 + round % 7), [1, 10, 300][round % 3]);
            let query = Query::parse(&analyzer, &asked.join(" "));
            let (found, expected) = (index.find(&query), by_the_formula(&rows, &allowed, &query.terms));
            let scorer = found.tally(&allowed).scorer();
            let (scores, mut best, mut slowly) =
                (found.scores(&scorer), Best::new(count, true), Best::new(count, true));
            assert!(
                allowed.iter().all(|row| (scores[row as usize] - expected[row as usize]).abs() < 1e-9),
                "{asked:?}"
            );
            allowed
                .iter()
                .filter(|row| scores[*row as usize] > 0.0)
                .for_each(|row| slowly.offer(scores[row as usize], row));
            found.best(&scorer, &allowed, &mut best);
            assert_eq!(best.finish(), slowly.finish(), "{asked:?}");

            let passing = |passes: &dyn Fn(&[String]) -> bool| -> RoaringBitmap {
                allowed
                    .iter()
                    .filter(|row| !asked.is_empty() && rows[*row as usize].as_deref().is_some_and(passes))
                    .collect()
            };
            assert_eq!(
                found.matching(&query, true, &allowed),
                passing(&|row| asked.iter().any(|word| row.contains(word)))
            );
            assert_eq!(
                found.matching(&query, false, &allowed),
                passing(&|row| asked.iter().all(|word| row.contains(word)))
            );
            let phrase = Query::parse(&analyzer, &format!("\"{}\"", asked.join(" ")));
            assert_eq!(
                found.matching(&phrase, false, &allowed),
                passing(&|row| row.windows(asked.len()).any(|run| run == asked))
            );
        }
    }
}
