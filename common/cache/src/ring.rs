//! The consistent-hash ring of the readers. One that joins or leaves moves only the files that it takes or had.

use twox_hash::XxHash64;

/// With this many points each, readers' shares differ by about a tenth.
const POINTS: u64 = 128;
const OWNERS: usize = 2;

#[derive(Default)]
pub struct Ring {
    pub readers: Vec<String>,
    /// In order, each with its place among the readers.
    points: Vec<(u64, usize)>,
}

impl Ring {
    pub fn new(readers: Vec<String>) -> Self {
        let points = readers
            .iter()
            .enumerate()
            .flat_map(|(place, name)| (0..POINTS).map(move |seed| (XxHash64::oneshot(seed, name.as_bytes()), place)));
        let mut points = Vec::from_iter(points);
        points.sort_unstable();
        Self { readers, points }
    }

    /// Every reader once, from the key's first owner on.
    pub fn from(&self, key: &str) -> impl Iterator<Item = &String> + use<'_> {
        let point = XxHash64::oneshot(POINTS, key.as_bytes());
        let (before, after) = self.points.split_at(self.points.partition_point(|(other, _)| *other < point));
        let mut seen = vec![false; self.readers.len()];
        let first_times =
            after.iter().chain(before).filter(move |(_, place)| !std::mem::replace(&mut seen[*place], true));
        first_times.take(self.readers.len()).map(|(_, place)| &self.readers[*place])
    }

    /// Those that hold a file's blocks for the others.
    pub fn owners(&self, path: &str) -> Vec<&String> {
        self.from(path).take(OWNERS).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_and_a_new_reader_takes_only_its_own() {
        let ring = |count: usize| Ring::new(Vec::from_iter((0..count).map(|number| format!("reader-{number}:8818"))));
        let (before, after, mut firsts) = (ring(4), ring(5), [0; 5]);
        for path in (0..10_000).map(|number| format!("data/{number}.parquet")) {
            let (old, new) = (before.owners(&path), after.owners(&path));
            let kept = Vec::from_iter(new.iter().copied().filter(|owner| **owner != after.readers[4]));
            assert!(new[0] != new[1] && old.starts_with(&kept), "{old:?} became {new:?}");
            firsts[after.readers.iter().position(|reader| reader == new[0]).unwrap()] += 1;
        }
        assert!(firsts.iter().all(|share| (1500..2500).contains(share)), "{firsts:?}");
        assert_eq!((ring(1).owners("f").len(), ring(0).owners("f").len()), (1, 0));
    }
}
