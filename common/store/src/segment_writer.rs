//! Writes batches out as segments with their key indexes, on every core and in bounded memory.

use std::collections::{BTreeSet, VecDeque};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;
use quire_index::{Keys, key_index};
use quire_model::threads::{CORES, blocking};
use quire_model::{Error, FieldId, Result, SystemField, Table, error, internal, ipc};
use quire_proto::{KeyFile, Segment, TimeBounds};
use roaring::RoaringTreemap;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};

use crate::segment::{FORMAT_KEY, FORMAT_VERSION, NAN_FIELDS_KEY};
use crate::{Staging, rows, timeline, versions};

/// Room for most footers, so that adding one does not copy the file.
const FOOTER_BYTES: usize = 32 << 10;

/// How large the pieces of a write may grow. Tests shrink them, to reach the paths of large writes.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    /// A write that is larger is staged, and bypasses the WAL.
    pub wal_write_bytes: usize,
    pub group_rows: usize,
    pub group_bytes: usize,
    pub segment_rows: usize,
    /// As encoded, with the keys.
    pub segment_bytes: usize,
    /// Row groups being encoded at once.
    pub encoders: usize,
    /// The most memory that building one graph takes. A segment that would need more gets several.
    pub graph_bytes: usize,
}

impl Sizes {
    /// Sizes with which one write holds about a quarter of `memory_bytes` at most.
    pub fn within(memory_bytes: usize) -> Self {
        let group_bytes = (memory_bytes / 48).clamp(1 << 20, 32 << 20);
        let cores = *CORES;
        Self {
            wal_write_bytes: 1 << 20,
            group_rows: 1 << 17,
            group_bytes,
            segment_rows: 1 << 20,
            segment_bytes: (memory_bytes / 20).clamp(4 << 20, 128 << 20),
            graph_bytes: (memory_bytes / 5).min(2 << 30),
            encoders: (memory_bytes / 16 / group_bytes).clamp(1, cores),
        }
    }

    /// The most memory that one write holds: groups being encoded, the rows in hand, and a segment with room to grow,
    /// or else half of one beside the last, which is being stored.
    pub fn working_bytes(&self) -> usize {
        (self.encoders + 1) * self.group_bytes + 2 * self.segment_bytes
    }
}

pub(crate) struct SegmentWriter {
    sizes: Sizes,
    /// The sets of fields to index: the key first.
    unique_sets: Vec<Vec<FieldId>>,
    /// Only users' tables get the ending by which other programs know Parquet.
    ending: &'static str,
    open: Option<OpenSegment>,
    /// At most one full segment, which is indexed and stored while the next one fills. It ends with the writer.
    storing: JoinSet<Result<(Segment, Staging)>>,
    /// Without their versions and stamps, which the caller knows.
    finished: Vec<Segment>,
}

struct OpenSegment {
    schema: SchemaRef,
    ids: Vec<FieldId>,
    file: SerializedFileWriter<Vec<u8>>,
    columns: ArrowRowGroupWriterFactory,
    /// Takes the rows of the last group to its encoder.
    group: Option<UnboundedSender<RecordBatch>>,
    group_rows: usize,
    group_bytes: usize,
    encoding: VecDeque<JoinHandle<Result<Vec<ArrowColumnChunk>>>>,
    keys: Vec<(Vec<FieldId>, Keys)>,
    row_count: usize,
    bounds: TimeBounds,
    nan_fields: BTreeSet<FieldId>,
}

fn failure(cause: impl std::fmt::Display) -> Error {
    error!(Internal, "cannot encode a segment: {cause}")
}

impl SegmentWriter {
    pub fn new(table: &Table, sizes: Sizes) -> Self {
        let ending = if internal::with_id(table.id).is_some() { "internal" } else { "parquet" };
        Self {
            sizes,
            unique_sets: table.unique_sets(),
            ending,
            open: None,
            storing: JoinSet::new(),
            finished: Vec::new(),
        }
    }

    /// Appends stored rows. Rows of another layout start another segment.
    pub async fn write(&mut self, rows: RecordBatch, staging: &mut Staging) -> Result<()> {
        for rows in ipc::split(rows, self.sizes.group_bytes) {
            self.write_piece(rows, staging).await?;
        }
        // Input that is always ready must not keep a time-out, or other statements, waiting.
        tokio::task::yield_now().await;
        Ok(())
    }

    async fn write_piece(&mut self, batch: RecordBatch, staging: &mut Staging) -> Result<()> {
        if self.open.as_ref().is_some_and(|open| open.schema != batch.schema()) {
            self.close(staging).await?;
        }
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(OpenSegment::new(batch.schema(), &self.unique_sets)?),
        };
        open.push(batch)?;
        if open.group_rows >= self.sizes.group_rows || open.group_bytes >= self.sizes.group_bytes {
            open.end_group();
            open.collect_groups(self.sizes.encoders - 1).await?;
            let bytes =
                open.file.bytes_written() + open.keys.iter().map(|(_, keys)| keys.memory_bytes()).sum::<usize>();
            if open.row_count >= self.sizes.segment_rows || bytes >= self.sizes.segment_bytes {
                self.close(staging).await?;
            } else if 2 * bytes >= self.sizes.segment_bytes {
                self.collect_stored(staging).await?;
            }
        }
        Ok(())
    }

    pub async fn finish(mut self, staging: &mut Staging) -> Result<Vec<Segment>> {
        self.close(staging).await?;
        self.collect_stored(staging).await?;
        Ok(self.finished)
    }

    /// The segments, each with its share of the rows' version ids.
    pub async fn finish_with(
        self,
        mut ids: RoaringTreemap,
        staging: &mut Staging,
    ) -> Result<Vec<(Segment, RoaringTreemap)>> {
        let mut finished = Vec::new();
        for mut segment in self.finish(staging).await? {
            let (end, mut own) = (ids.select(segment.row_count.into()).unwrap_or(u64::MAX), ids.clone());
            own.remove_range(end..);
            ids.remove_range(..end);
            versions::attach(&mut segment, own.clone(), staging).await?;
            finished.push((segment, own));
        }
        Ok(finished)
    }

    /// Starts to store the open segment, once the one before it is stored.
    async fn close(&mut self, staging: &mut Staging) -> Result<()> {
        self.collect_stored(staging).await?;
        let Some(mut open) = self.open.take() else { return Ok(()) };
        open.end_group();
        // The next segment gets all the encoders.
        open.collect_groups(0).await?;
        let (ending, mut own) = (self.ending, staging.beside());
        self.storing.spawn(async move {
            let stored = open.store(ending, &mut own).await;
            stored.map(|segment| (segment, own))
        });
        Ok(())
    }

    async fn collect_stored(&mut self, staging: &mut Staging) -> Result<()> {
        if let Some(stored) = self.storing.join_next().await {
            let (segment, mut own) = stored.map_err(failure)??;
            staging.absorb(&mut own);
            self.finished.push(segment);
        }
        Ok(())
    }
}

impl OpenSegment {
    fn new(schema: SchemaRef, unique_sets: &[Vec<FieldId>]) -> Result<Self> {
        let ids = rows::field_ids(&schema)?;
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::LZ4_RAW)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            // Small pages and dictionaries, since a read by key decodes one of each for every column.
            .set_data_page_row_count_limit(8192)
            .set_data_page_size_limit(256 << 10)
            .set_dictionary_page_size_limit(128 << 10)
            .set_key_value_metadata(Some(vec![KeyValue::new(FORMAT_KEY.into(), FORMAT_VERSION.to_owned())]));
        let rising = [SystemField::ValidFrom, SystemField::SystemFrom, SystemField::Commit].map(SystemField::id);
        for (column, id) in schema.fields().iter().zip(&ids) {
            let is_whole = matches!(column.data_type(), DataType::Int64 | DataType::Timestamp(..));
            if is_whole && (unique_sets[0].first() == Some(id) || rising.contains(id)) {
                let path = ColumnPath::new(vec![column.name().clone()]);
                properties = properties.set_column_dictionary_enabled(path.clone(), false);
                properties = properties.set_column_encoding(path, Encoding::DELTA_BINARY_PACKED);
            }
        }
        let writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties.build()));
        let (file, columns) = writer.and_then(ArrowWriter::into_serialized_writer).map_err(failure)?;
        // Rows that are older than a field of an index get no file for it. Those older than the key have no key.
        let is_stored = |set: &Vec<FieldId>| set.iter().all(|id| ids.contains(id));
        let mut sets = unique_sets.iter().cloned();
        let key = sets.next().filter(is_stored).unwrap_or_default();
        Ok(Self {
            keys: [key].into_iter().chain(sets.filter(is_stored)).map(|set| (set, Keys::default())).collect(),
            schema,
            ids,
            file,
            columns,
            group: None,
            group_rows: 0,
            group_bytes: 0,
            encoding: VecDeque::new(),
            row_count: 0,
            bounds: TimeBounds::default(),
            nan_fields: BTreeSet::new(),
        })
    }

    fn push(&mut self, batch: RecordBatch) -> Result<()> {
        for (fields, keys) in &mut self.keys {
            keys.append(&rows::columns(&batch, &self.ids, fields)?)?;
        }
        self.row_count += batch.num_rows();
        timeline::include(&mut self.bounds, &batch, &self.ids);
        for (column, id) in batch.columns().iter().zip(&self.ids) {
            if column.as_primitive_opt::<Float64Type>().is_some_and(|floats| floats.values().iter().any(|x| x.is_nan()))
            {
                self.nan_fields.insert(*id);
            }
        }
        self.group_rows += batch.num_rows();
        self.group_bytes += ipc::weight(&batch);
        let group = match &self.group {
            Some(group) => group,
            None => {
                let number = self.file.flushed_row_groups().len() + self.encoding.len();
                let writers = self.columns.create_column_writers(number).map_err(failure)?;
                let (group, batches) = mpsc::unbounded_channel();
                self.encoding.push_back(tokio::spawn(encode_group(writers, batches)));
                self.group.insert(group)
            }
        };
        // An encoder that has failed says why when its group is collected.
        let _ = group.send(batch);
        Ok(())
    }

    fn end_group(&mut self) {
        (self.group, self.group_rows, self.group_bytes) = (None, 0, 0);
    }

    /// Appends encoded groups to the file, in order, until at most `left` are still being encoded.
    async fn collect_groups(&mut self, left: usize) -> Result<()> {
        while self.encoding.len() > left
            && let Some(encoding) = self.encoding.pop_front()
        {
            let chunks = encoding.await.map_err(failure)??;
            let bytes: u64 = chunks.iter().map(|chunk| chunk.close().bytes_written).sum();
            self.file.inner_mut().reserve(bytes as usize + FOOTER_BYTES);
            let mut group = self.file.next_row_group().map_err(failure)?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group)).map_err(failure)?;
            group.close().map_err(failure)?;
        }
        Ok(())
    }

    /// Comes once its groups are collected.
    async fn store(mut self, ending: &'static str, staging: &mut Staging) -> Result<Segment> {
        let mut indexes = Vec::new();
        for (fields, keys) in std::mem::take(&mut self.keys) {
            let (index, directory) = spawn_blocking(move || key_index::build(&keys)).await.map_err(failure)?;
            let (file, (min_key, max_key)) = (Some(staging.put("keys", index).await?), directory.key_range());
            indexes.push(KeyFile { fields: FieldId::stored(&fields), file, min_key, max_key });
        }
        let nan_fields: Vec<_> = self.nan_fields.iter().map(FieldId::to_string).collect();
        self.file.append_key_value_metadata(KeyValue::new(NAN_FIELDS_KEY.into(), nan_fields.join(",")));
        let rows = staging.put(ending, self.file.into_inner().map_err(failure)?.into()).await?;
        Ok(Segment {
            rows: Some(rows),
            indexes,
            row_count: self.row_count as u32,
            bounds: Some(self.bounds),
            ..Segment::default()
        })
    }
}

/// Encodes a group's rows as they come, and holds no thread while it waits for more.
async fn encode_group(
    mut writers: Vec<ArrowColumnWriter>,
    mut incoming: UnboundedReceiver<RecordBatch>,
) -> Result<Vec<ArrowColumnChunk>> {
    while let Some(first) = incoming.recv().await {
        let encode = move || {
            for batch in [first].into_iter().chain(std::iter::from_fn(|| incoming.try_recv().ok())) {
                let mut writers = writers.iter_mut();
                for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                    let leaves = compute_leaves(field, column).map_err(failure)?;
                    leaves
                        .iter()
                        .zip(&mut writers)
                        .try_for_each(|(leaf, writer)| writer.write(leaf))
                        .map_err(failure)?;
                }
            }
            Ok((writers, incoming))
        };
        (writers, incoming) = blocking(encode).await?;
    }
    blocking(move || writers.into_iter().map(|writer| writer.close().map_err(failure)).collect()).await
}
