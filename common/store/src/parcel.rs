//! Takes allowed rows to another reader.
//!
//! A parcel has the very positions that its sender worked out. So its receiver needs no snapshot, catalog or rules, and
//! cannot differ from the sender on any of them.

use std::sync::Arc;

use quire_model::{Field, Period, Result, Timestamp, Window, error, ipc};
use quire_proto::{Parcel, ParcelPart, ParcelPiece};
use roaring::RoaringBitmap;

use crate::closures::ClosureList;
use crate::fragments::Cutter;
use crate::versions::Versions;
use crate::{Allowed, Files, Part, TableReader, bitmaps};

/// The place of the very same value, which is added if it is new.
fn place_of<'a, T>(known: &mut Vec<&'a Arc<T>>, value: &'a Arc<T>) -> usize {
    known.iter().rposition(|other| Arc::ptr_eq(other, value)).unwrap_or_else(|| {
        known.push(value);
        known.len() - 1
    })
}

impl Allowed {
    /// Whether another node can read these fields of it. It has neither a transaction's writes nor the other tables.
    pub fn travels(&self, fields: &[Field]) -> bool {
        self.table.pending.is_none() && fields.iter().all(|field| field.embedding.is_none())
    }

    /// The path of its segment, by which the ring places it, and how many rows that has.
    pub fn home(&self) -> Option<(&str, u32)> {
        self.part.segment().map(|segment| (crate::layout::path_of(&segment.rows), segment.row_count))
    }
}

/// For a read of these fields, or else for a search. The pieces are of one table and one window.
pub fn pack<'a>(pieces: impl IntoIterator<Item = &'a Allowed>, fields: Option<&[Field]>) -> Result<Parcel> {
    let (mut parcel, mut parts, mut lists) = (Parcel::default(), Vec::new(), Vec::new());
    for piece in pieces {
        let (part, Window { system, valid }) = (place_of(&mut parts, &piece.part), piece.window);
        if part == parcel.parts.len() {
            let closures = piece.cutter.0.iter().filter(|_| fields.is_some_and(|fields| piece.is_cut(fields)));
            let rows = piece.part.tail_rows().map(|rows| ipc::encode(rows.schema_ref(), std::slice::from_ref(rows)));
            parcel.parts.push(ParcelPart {
                segment: piece.part.segment().cloned(),
                rows: rows.transpose()?.unwrap_or_default(),
                versions: bitmaps::encode(piece.part.versions.set.clone()),
                stamp: piece.part.stamp.as_deref().cloned(),
                bounds: Some(piece.part.bounds),
                closures: closures.map(|list| place_of(&mut lists, list) as u32).collect(),
            });
        }
        let mut positions = Vec::new();
        piece.positions.serialize_into(&mut positions)?;
        parcel.pieces.push(ParcelPiece { part: part as u32, positions: positions.into() });
        parcel.window = [system].into_iter().chain(valid).flat_map(|period| [period.from.0, period.to.0]).collect();
    }
    Ok(Parcel { closures: lists.iter().map(|list| list.encode().into()).collect(), ..parcel })
}

/// Only for a parcel from a peer that knows the cluster's secret.
pub fn unpack(parcel: Parcel, files: &Files) -> Result<Vec<Allowed>> {
    let broken = || error!(Protocol, "a peer's rows do not hold together");
    let lists =
        parcel.closures.iter().map(|list| ClosureList::decode(list, "a parcel", Timestamp::NEVER).map(Arc::new));
    let lists = lists.collect::<Result<Vec<_>>>()?;
    let part = |sent: ParcelPart| {
        let body = match &sent.segment {
            Some(segment) => Part::of_segment(segment, &files.pins)?,
            None => {
                Part::in_memory(ipc::decode(sent.rows)?.1.pop().ok_or_else(broken)?, Vec::new(), Default::default())?
            }
        };
        let (versions, stamp) = (Versions::new(bitmaps::decode(&sent.versions)?).into(), sent.stamp.map(Arc::new));
        let cutter = sent.closures.iter().map(|place| lists.get(*place as usize).cloned()).collect::<Option<_>>();
        let part = Part { versions, stamp, bounds: sent.bounds.unwrap_or_default(), ..body };
        Ok((Arc::new(part), Cutter(cutter.ok_or_else(broken)?)))
    };
    let parts = parcel.parts.into_iter().map(part).collect::<Result<Vec<_>>>()?;
    let period = |place: usize| {
        parcel.window.as_chunks().0.get(place).map(|[from, to]| Period { from: Timestamp(*from), to: Timestamp(*to) })
    };
    let (files, (none, closures, pending, permit, siblings)) = (files.clone(), Default::default());
    let table = TableReader { files, parts: none, closures, pending, permit, siblings };
    let piece = |sent: &ParcelPiece| {
        let ((part, cutter), system) = parts.get(sent.part as usize).cloned().zip(period(0)).ok_or_else(broken)?;
        let (positions, window) =
            (RoaringBitmap::deserialize_from(&sent.positions[..])?, Window { system, valid: period(1) });
        Ok(Allowed { table: table.clone(), part, cutter, window, positions })
    };
    parcel.pieces.iter().map(piece).collect()
}
