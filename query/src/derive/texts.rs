//! Extractors and mentions: what is found in the texts of new versions.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringViewArray, UInt32Array};
use arrow::compute::{concat_batches, take};
use futures::TryStreamExt;
use quire_extract::{Kind, Names};
use quire_model::convert::json;
use quire_model::derived::{DETAIL, ORIGIN};
use quire_model::threads::blocking;
use quire_model::{Field, FieldId, Period, Result, SystemField, Table, Timestamp, Type, ipc, refuse};
use quire_proto::{Extractor, Texts};
use quire_store::{Allowed, periods_of, stored_schema};
use serde_json::Value;

use super::Work;
use super::by_row::{ENOUGH_ROWS, Made, Maker};
use crate::errors::Refused;

/// A row's texts. Those of a `json` field are its strings, without their escapes.
pub(super) fn texts_at(field: &Field, values: &ArrayRef, row: usize) -> Vec<String> {
    let Some(text) = values.is_valid(row).then(|| values.as_string_view().value(row)) else { return Vec::new() };
    if field.ty != Type::Json {
        return vec![text.into()];
    }
    let (mut waiting, mut texts) = (Vec::from_iter(serde_json::from_str::<Value>(text).ok()), Vec::new());
    while let Some(next) = waiting.pop() {
        match next {
            Value::String(text) => texts.push(text),
            Value::Array(items) => waiting.extend(items.into_iter().rev()),
            Value::Object(members) => waiting.extend(members.into_values().rev()),
            _ => {}
        }
    }
    texts
}

/// The key's value. One of several fields is a JSON array.
fn records(key: &[Field], columns: &[ArrayRef], rows: &[u32]) -> Result<ArrayRef> {
    let rows = UInt32Array::from(rows.to_vec());
    let columns = columns[..key.len()].iter().map(|values| take(values, &rows, None)).collect::<Result<Vec<_>, _>>()?;
    if let [only] = &columns[..] {
        return Ok(only.clone());
    }
    let parts = columns.iter().map(|values| json::column(values, false)).collect::<Result<Vec<_>>>()?;
    let record = |row| format!("[{}]", Vec::from_iter(parts.iter().map(|part| part.value(row))).join(","));
    Ok(Arc::new(StringViewArray::from_iter_values((0..rows.len()).map(record))))
}

fn texts(values: impl Iterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringViewArray::from_iter_values(values))
}

/// The names of some versions, and for each its id, its key and its valid period.
struct Bearers {
    names: Names,
    ids: ArrayRef,
    keys: ArrayRef,
    periods: Vec<Period>,
}

impl Bearers {
    fn memory_bytes(&self) -> usize {
        self.names.memory_bytes() + self.keys.get_array_memory_size() + 24 * self.periods.len()
    }

    /// For batches of a key and a text.
    fn maker(self: Arc<Self>, text: Field) -> Maker {
        Arc::new(move |read: &RecordBatch| {
            let (mut rows, mut bearers, mut confidences, mut taken) = (Vec::new(), Vec::new(), Vec::new(), 0);
            while taken < read.num_rows() && rows.len() < ENOUGH_ROWS {
                let row = taken;
                taken += 1;
                // No name has a control character between its words.
                for (bearer, confidence) in self.names.find(&texts_at(&text, read.column(1), row).join("\0")) {
                    rows.push(row as u32);
                    bearers.push(bearer as u32);
                    confidences.push(confidence);
                }
            }
            let within = bearers.iter().map(|bearer| self.periods[*bearer as usize]).collect();
            let (own, bearers) = (UInt32Array::from(rows.clone()), UInt32Array::from(bearers));
            let [ids, keys] = [&self.ids, &self.keys].map(|values| take(values, &bearers, None));
            let columns =
                vec![ids?, take(read.column(0), &own, None)?, keys?, Arc::new(Float64Array::from(confidences))];
            Ok(Made { taken, rows, columns, within })
        })
    }
}

impl<'a> Work<'a> {
    /// The table, and its key and then those fields.
    fn source_of(&self, texts: &Texts) -> Result<(&'a Arc<Table>, Vec<Field>)> {
        let (source, ids) = (self.scope.source(texts.table)?, FieldId::all(&texts.fields));
        Ok((source, source.fields_with(&source.key).chain(source.fields_with(&ids)).cloned().collect()))
    }

    pub(super) async fn extract(&mut self, extractor: &Extractor) -> Result<()> {
        let (source, inputs) = self.source_of(self.table.texts()[0])?;
        let kinds = extractor.kinds.iter().map(|word| Kind::named(word)).collect::<Result<Vec<_>>>()?;
        let (fields, key_width) = (inputs.clone(), source.key.len());
        let make = move |read: &RecordBatch| {
            let (mut rows, mut found) = (Vec::new(), Vec::new());
            for (row, place) in
                (0..read.num_rows()).flat_map(|row| (key_width..fields.len()).map(move |place| (row, place)))
            {
                let text = texts_at(&fields[place], read.column(place), row).join("\n");
                found.extend(
                    kinds
                        .iter()
                        .flat_map(|kind| kind.find(&text).into_iter().map(|value| (&fields[place], *kind, value))),
                );
                rows.resize(found.len(), row as u32);
            }
            let columns = vec![
                Arc::new(Int64Array::from_iter_values(found.iter().map(|(field, ..)| field.id.0.into()))) as ArrayRef,
                records(&fields[..key_width], read.columns(), &rows)?,
                texts(found.iter().map(|(field, ..)| &field.name)),
                texts(found.iter().map(|(_, kind, _)| kind.word())),
                texts(found.iter().map(|(.., value)| value)),
                Arc::new(Float64Array::from_iter_values(found.iter().map(|(_, kind, _)| kind.confidence()))),
            ];
            Ok(Made { taken: read.num_rows(), rows, columns, within: Vec::new() })
        };
        self.repeat_closures(source, ORIGIN).await?;
        self.add(self.scope.open(source).await?.written_in(self.fresh()).await?, &inputs, Arc::new(make)).await
    }

    /// `fields` are a key and a name.
    async fn bearers(&self, versions: Vec<Allowed>, fields: &[Field]) -> Result<Bearers> {
        let system = [SystemField::Version, SystemField::ValidFrom, SystemField::ValidTo].map(SystemField::field);
        let (fields, memory) =
            (Arc::<[Field]>::from([fields, &system].concat()), self.scope.engine.reserve("names", 0)?);
        let mut all = vec![RecordBatch::new_empty(stored_schema(fields.iter()))];
        for rows in versions {
            let mut batches = rows.read(fields.clone()).await?;
            while let Some(batch) = batches.try_next().await? {
                // The automaton has a state for nearly every letter.
                memory.try_grow(8 * ipc::weight(&batch)).refused()?;
                all.push(batch);
            }
        }
        blocking(move || {
            let all = ipc::compacted(&concat_batches(all[0].schema_ref(), &all)?)?;
            let (names, periods) = (
                Names::new(all.column(1).as_string_view().iter())?,
                periods_of(all.column(3), all.column(4), Timestamp::EVER),
            );
            Ok(Bearers { names, keys: all.column(0).clone(), ids: all.column(2).clone(), periods })
        })
        .await
    }

    /// New texts are searched for every name, and old ones for the new names.
    pub(super) async fn find_mentions(&mut self) -> Result<()> {
        let [texts, names] = self.table.texts()[..] else { refuse!(Damaged, "mentions lack their tables") };
        let ((from, text), (to, name), fresh) = (self.source_of(texts)?, self.source_of(names)?, self.fresh());
        self.repeat_closures(from, ORIGIN).await?;
        self.repeat_closures(to, DETAIL).await?;
        let (texts, names, snapshot) =
            (self.scope.open(from).await?, self.scope.open(to).await?, &self.scope.branch()?.snapshot);
        let has_rows = |versions: &Vec<Allowed>| versions.iter().any(|rows| rows.count() > 0);
        if let Some(new) = Some(texts.written_in(fresh).await?).filter(has_rows) {
            let key = format!("names{:?}", (snapshot.epoch, to.id, name[1].id, snapshot.table(to.id).last_commit));
            let read = async || {
                let all = self.bearers(names.written_in(Period::ALL).await?, &name).await?;
                let bytes = all.memory_bytes();
                Ok((all, bytes))
            };
            let all = self.scope.engine.files.cache.decoded(&key, read).await?;
            self.add(new, &text, all.maker(text[1].clone())).await?;
        }
        if let Some(new) = Some(names.written_in(fresh).await?).filter(has_rows).filter(|_| self.since.is_some()) {
            let (new, old) =
                (Arc::new(self.bearers(new, &name).await?), Period { from: Timestamp::EVER, to: fresh.from });
            self.add(texts.written_in(old).await?, &text, new.maker(text[1].clone())).await?;
        }
        Ok(())
    }
}
