//! Makes a graph of the allowed rows of an edge table, and of the tables of its ends.
//!
//! The segments' side files are merged once, for all callers and times. A read adds the tail, and its own bitmaps.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanBufferBuilder, RecordBatch, new_empty_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat_batches;
use arrow::datatypes::Float64Type;
use futures::TryStreamExt;
use quire_index::Keys;
use quire_index::graph::{Csr, Graph, Span, marked};
use quire_model::convert::convert;
use quire_model::threads::blocking;
use quire_model::{Field, Result, Table, Type, Window, error};
use roaring::RoaringBitmap;
use sha2::{Digest, Sha256};

use crate::{Allowed, Files, Part, Side, TableReader, bitmaps, rows};

/// The table of one side's nodes, as the caller sees it, and its key.
pub struct Ends {
    pub table: TableReader,
    pub key: Field,
}

/// A part's value for each row, and the rows where that is negative or NaN.
type Weights = (Vec<f64>, RoaringBitmap);

/// The parts of an edge table, in the order in which a graph numbers their rows: the segments first.
pub struct Edges {
    files: Files,
    ends: Arc<[Field]>,
    has_two_sides: bool,
    window: Window,
    parts: Vec<Allowed>,
    segments: usize,
    /// Under which the segments' merged graph is cached.
    name: String,
}

impl Part {
    async fn whole(
        self: &Arc<Self>,
        files: &Files,
        fields: &Arc<[Field]>,
        positions: RoaringBitmap,
    ) -> Result<RecordBatch> {
        let batches: Vec<_> = self.read(files, fields.clone(), positions).await?.try_collect().await?;
        Ok(concat_batches(&rows::stored_schema(fields.iter()), &batches)?)
    }

    pub(crate) async fn graph_of_rows(
        self: &Arc<Self>,
        files: &Files,
        ends: &Arc<[Field]>,
        has_two_sides: bool,
    ) -> Result<Csr> {
        let rows = self.whole(files, ends, bitmaps::positions(0..self.row_count)).await?;
        blocking(move || Csr::new([0, 1].map(|end| rows.column(end).clone()), has_two_sides)).await
    }
}

impl Edges {
    pub async fn new(table: &Table, reader: &TableReader, window: Window) -> Result<Self> {
        let Some(side @ Side::Graph(..)) = Side::of_edges(table)? else {
            return Err(error!(Internal, "it has no edges"));
        };
        let (mut parts, mut name) =
            (Vec::new(), Sha256::new_with_prefix(format!("{} {:?}", side.name(), table.ends()?.map(|end| end.ty))));
        for part in reader.parts.iter().filter(|part| part.may_show(window)) {
            name.update(part.cache_key("").unwrap_or_default());
            parts.push(reader.allowed(part, window).await?);
        }
        parts.sort_by_key(|rows| rows.part.segment().is_none());
        Ok(Self {
            files: reader.files.clone(),
            ends: table.ends()?.into(),
            has_two_sides: matches!(side, Side::Graph(_, true)),
            segments: parts.partition_point(|rows| rows.part.segment().is_some()),
            name: format!("graph{}", hex::encode(name.finalize())),
            window,
            parts,
        })
    }

    /// The memory that [`Edges::graph`] needs, beside what the cache holds.
    pub fn bytes_to_build(&self) -> usize {
        let built = if self.files.cache.held::<Arc<Csr>>(&self.name).is_some() { self.segments } else { 0 };
        self.parts[built..].iter().map(|rows| rows.part.row_count as usize * Csr::BYTES_TO_BUILD).sum()
    }

    async fn piece(&self, part: &Arc<Part>) -> Result<Arc<Csr>> {
        let (files, side) = (&self.files, Side::Graph(self.ends.clone(), self.has_two_sides));
        if let Some(file) = part.side_file(&side, files) {
            let read = async {
                let (bytes, name) = (files.read_whole(file).await?, file.path.clone());
                blocking(move || Csr::decode(&bytes, &name)).await
            };
            if let Some(graph) = files.unless_damaged(file, read.await)? {
                return Ok(graph.into());
            }
        }
        let build = async || part.graph_of_rows(files, &self.ends, self.has_two_sides).await;
        match part.segment() {
            Some(_) => build().await.map(Arc::new),
            None => part.of_rows(files, side.name(), async || Ok((build().await?, 0))).await,
        }
    }

    async fn merged(&self, parts: &[Allowed]) -> Result<Arc<Csr>> {
        let mut pieces = Vec::new();
        for rows in parts {
            pieces.push(self.piece(&rows.part).await?);
        }
        match &pieces[..] {
            [] => Csr::new([0, 1].map(|end| new_empty_array(&self.ends[end].ty.arrow())), self.has_two_sides)
                .map(Arc::new),
            [only] => Ok(only.clone()),
            _ => blocking(move || Csr::merged(&pieces).map(Arc::new)).await,
        }
    }

    /// `sides` has one table, or two if the edges lead from one to another.
    pub async fn graph(&self, sides: &[Ends]) -> Result<Graph> {
        let (segments, tail) = self.parts.split_at(self.segments);
        let merge = async || self.merged(segments).await.map(|graph| (graph.clone(), graph.memory_bytes()));
        let shared = self.files.cache.decoded(&self.name, merge).await?.as_ref().clone();
        let spans = self.parts.iter().scan(0, |next, Allowed { part, positions, .. }| {
            let allowed = (positions.len() < part.row_count.into()).then(|| positions.clone());
            Some(Span { first: std::mem::replace(next, *next + part.row_count), allowed })
        });
        let mut graph = Graph::new(shared.clone(), self.merged(tail).await?, spans.collect())?;
        let (mut in_segments, mut others) = (Vec::new(), Vec::new());
        for (side, Ends { table, key }) in sides.iter().enumerate() {
            let (key, added) = (Arc::<[Field]>::from([key.clone()]), Keys::of(&[graph.added_keys(side)?])?);
            let mut few = table.find(&key, &added.sorted(), self.window).await?;
            for part in table.parts.iter().filter(|part| part.may_show(self.window)) {
                let rows = table.allowed(part, self.window).await?;
                match part.segment() {
                    Some(_) => in_segments.push(self.nodes_in(&shared, side, &rows, &key).await?),
                    None => few.push(rows),
                }
            }
            for rows in few {
                let keys = rows.part.whole(&self.files, &key, rows.positions).await?;
                others.extend(graph.find(side, keys.column(0))?.into_iter().flatten());
            }
        }
        graph.visible = in_segments.into_iter().reduce(|all, more| &all | &more).unwrap_or(graph.visible);
        if graph.visible.len() < graph.numbers() as usize || !others.is_empty() {
            let mut visible = BooleanBufferBuilder::new(graph.numbers() as usize);
            visible.append_buffer(&graph.visible);
            visible.resize(graph.numbers() as usize);
            others.into_iter().for_each(|node| visible.set_bit(node as usize, true));
            graph.visible = visible.finish();
        }
        Ok(graph)
    }

    /// The nodes of `shared` that some rows of a segment have as their keys.
    async fn nodes_in(
        &self,
        shared: &Arc<Csr>,
        side: usize,
        rows: &Allowed,
        key: &Arc<[Field]>,
    ) -> Result<BooleanBuffer> {
        let (part, files, mut digest) = (&rows.part, &self.files, Vec::new());
        if rows.count() < part.row_count.into() {
            rows.positions.serialize_into(&mut digest)?;
        }
        let by_position = async || {
            let (keys, shared) = (part.whole(files, key, bitmaps::positions(0..part.row_count)).await?, shared.clone());
            let nodes = blocking(move || shared.nodes.find(side, keys.column(0))).await?;
            let bytes = size_of_val(nodes.as_slice());
            Ok((nodes, bytes))
        };
        let mark = async || {
            let nodes = part.derived(files, format!("{} {side}", self.name), by_position).await?;
            let marks = marked(shared.nodes.count(), rows.positions.iter().filter_map(|at| nodes[at as usize].ok()));
            Ok((marks, shared.nodes.count() as usize / 8))
        };
        let name = format!("{} {side} {}", self.name, hex::encode(Sha256::digest(digest)));
        Ok(part.derived(files, name, mark).await?.as_ref().clone())
    }

    /// For each part, the number of its first row and its weights, in which a NULL is infinite.
    /// `shown` makes the values of the inputs, unless the caller sees the first as it is.
    pub async fn weights(
        &self,
        inputs: Arc<[Field]>,
        shown: Option<&(dyn Fn(RecordBatch) -> Result<ArrayRef> + Sync)>,
    ) -> Result<Vec<(u32, Arc<Weights>)>> {
        let (mut all, mut first) = (Vec::new(), 0);
        for Allowed { part, .. } in &self.parts {
            let read = async || {
                let rows = part.whole(&self.files, &inputs, bitmaps::positions(0..part.row_count)).await?;
                let values = convert(&shown.map_or(Ok(rows.column(0).clone()), |shown| shown(rows))?, &Type::Float)?;
                let values = values.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(f64::INFINITY));
                let values = Vec::from_iter(values);
                let bad = (0..).zip(&values).filter(|(_, value)| value.is_nan() || **value < 0.0).map(|(row, _)| row);
                let bad = RoaringBitmap::from_iter(bad);
                Ok(((values, bad), 8 * part.row_count as usize))
            };
            let weights = match shown {
                Some(_) => Arc::new(read().await?.0),
                None => {
                    part.of_rows(&self.files, format!("weights{:?}", (inputs[0].id, &inputs[0].backfill)), read).await?
                }
            };
            all.push((first, weights));
            first += part.row_count;
        }
        Ok(all)
    }
}
