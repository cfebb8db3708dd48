//! The readers that share one read, and which of them gets which rows.

use std::sync::Arc;

use quire_store::cache::Ring;

use crate::Scope;

pub(crate) struct Crew {
    /// This one first.
    pub readers: Vec<String>,
    ring: Arc<Ring>,
}

impl Crew {
    /// `None` if one reader is to do it all. The count must not depend on hidden rows.
    pub fn for_rows(scope: &Scope, rows: impl FnOnce() -> u64) -> Option<Self> {
        let ring = scope.engine.files.cache.ring().filter(|ring| ring.readers.len() > 1 && !scope.is_in_transaction)?;
        let (own, wanted) = (scope.engine.governance.lease.node(), rows().checked_div(scope.settings.rows_per_reader)?);
        let others = ring.from(own).map(String::as_str).filter(|name| *name != own);
        let readers = Vec::from_iter([own].into_iter().chain(others).take(wanted as usize).map(String::from));
        (readers.len() > 1).then_some(Self { readers, ring })
    }

    /// For each piece, by its segment's path and its weight, a place among the first `count` readers. It goes to the
    /// first along the ring that has not got its share yet. A piece of the tail stays here.
    pub fn places(&self, pieces: &[(Option<&str>, u64)], count: usize) -> Vec<usize> {
        let (share, mut loads) = (pieces.iter().map(|(_, weight)| weight).sum::<u64>() / count as u64, vec![0; count]);
        loads[0] = pieces.iter().filter(|(path, _)| path.is_none()).map(|(_, weight)| weight).sum();
        let place = |(path, weight): &(Option<&str>, u64)| {
            let Some(path) = path else { return 0 };
            let mut along =
                self.ring.from(path).filter_map(|name| self.readers[..count].iter().position(|own| own == name));
            let with_room = along.find(|place| loads[*place] + weight / 2 <= share);
            let place = with_room.or_else(|| (0..count).min_by_key(|place| loads[*place])).unwrap_or(0);
            loads[place] += weight;
            place
        };
        pieces.iter().map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_goes_to_its_owner_unless_that_has_its_share() {
        let readers = Vec::from_iter(["a:1", "b:1", "c:1"].map(String::from));
        let crew = Crew { ring: Ring::new(readers.clone()).into(), readers };
        let paths = Vec::from_iter((0..300).map(|number| format!("{number}.parquet")));
        let pieces = Vec::from_iter(paths.iter().map(|path| (Some(path.as_str()), 10)).chain([(None, 30)]));
        let places = crew.places(&pieces, 3);
        let at_home =
            paths.iter().zip(&places).filter(|(path, place)| *crew.ring.owners(path)[0] == crew.readers[**place]);
        assert!(at_home.count() > 260 && places[300] == 0);
        assert_eq!(
            [0, 1, 2].map(|reader| places[..300].iter().filter(|place| **place == reader).count()),
            [98, 101, 101]
        );
    }
}
