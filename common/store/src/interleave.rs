//! Reads chosen rows of several parts as one stream, in the order of their version ids.

use std::iter::Peekable;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use futures::TryStreamExt;
use quire_model::{Field, Result, error};
use roaring::{RoaringBitmap, RoaringTreemap, treemap};

use crate::{Batches, Files, Part};

const BATCH_ROWS: usize = 8192;

pub(crate) struct Interleaving {
    lanes: Vec<Lane>,
    versions: RoaringTreemap,
}

struct Lane {
    ids: Peekable<treemap::IntoIter>,
    /// Reads nothing until its first row is due, so parts that do not overlap are in memory one at a time.
    batches: Batches,
    /// What is left of the batch being read.
    rest: Option<RecordBatch>,
}

impl Interleaving {
    pub async fn new(files: &Files, inputs: Vec<(Arc<Part>, RoaringBitmap)>, fields: Arc<[Field]>) -> Result<Self> {
        let (mut lanes, mut versions) = (Vec::new(), RoaringTreemap::new());
        for (part, positions) in inputs.into_iter().filter(|(_, positions)| !positions.is_empty()) {
            let ids = part.versions(files).await?.at_all(&positions);
            versions |= &ids;
            let batches = part.read(files, fields.clone(), positions).await?;
            lanes.push(Lane { ids: ids.into_iter().peekable(), batches, rest: None });
        }
        Ok(Self { lanes, versions })
    }

    pub fn versions(&self) -> RoaringTreemap {
        self.versions.clone()
    }

    /// A batch ends where one of its sources does, so it draws on at most one batch of each part.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        self.lanes.retain_mut(|lane| lane.ids.peek().is_some());
        let (mut picked, mut taken) = (Vec::new(), vec![0; self.lanes.len()]);
        while picked.len() < BATCH_ROWS {
            let heads = self.lanes.iter_mut().enumerate().filter_map(|(place, lane)| Some((*lane.ids.peek()?, place)));
            let Some((_, place)) = heads.min() else { break };
            let lane = &mut self.lanes[place];
            if lane.rest.is_none() {
                lane.rest = lane.batches.try_next().await?;
            }
            let rows = lane.rest.as_ref().ok_or_else(|| error!(Damaged, "a segment has fewer rows than versions"))?;
            if taken[place] == rows.num_rows() {
                break;
            }
            lane.ids.next();
            picked.push((place, taken[place]));
            taken[place] += 1;
        }
        let sources: Vec<_> = (0..self.lanes.len()).filter(|place| taken[*place] > 0).collect();
        let rows: Vec<_> = sources.iter().filter_map(|place| self.lanes[*place].rest.as_ref()).collect();
        let batch = match rows[..] {
            [] => return Ok(None),
            [only] => only.slice(0, picked.len()),
            _ => {
                picked.iter_mut().for_each(|(place, _)| *place = sources.partition_point(|source| source < place));
                interleave_record_batch(&rows, &picked)?
            }
        };
        for (lane, taken) in self.lanes.iter_mut().zip(taken) {
            lane.rest = lane
                .rest
                .take()
                .filter(|rest| taken < rest.num_rows())
                .map(|rest| rest.slice(taken, rest.num_rows() - taken));
        }
        Ok(Some(batch))
    }
}
