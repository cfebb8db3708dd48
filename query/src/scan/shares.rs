//! Cuts a scan into a share for each reader, and packs a share for its way there.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use quire_model::{Field, Result, refuse};
use quire_proto::ScanShare;
use quire_store::parcel;

use super::source::{Piece, Source, by_rank, partitions};
use super::veil::Veil;
use crate::spread::{Codec, Crew};

impl Source {
    /// For the crew's first readers. Each has as many partitions as the whole.
    pub(crate) fn shares(&self, crew: &Crew, count: usize) -> Vec<Self> {
        let (mut pieces, is_veiled) = (self.partitions.concat(), self.veil.is_some());
        // Where segments end, and so where the ring would put them, depends on hidden rows.
        let shares = if is_veiled || pieces.len() < 2 * count {
            // The tail comes last, and this reader first.
            Vec::from_iter(by_rank(pieces, count).into_iter().rev())
        } else {
            pieces.sort_by(|a, b| a.rows.home().cmp(&b.rows.home()));
            let weights = pieces.iter().map(|piece| (piece.rows.home().map(|(path, _)| path), piece.rows.count()));
            let (places, mut shares) = (crew.places(&Vec::from_iter(weights), count), vec![Vec::new(); count]);
            places.into_iter().zip(pieces).for_each(|(place, piece)| shares[place].push(piece));
            shares
        };
        let share = |pieces| self.with(partitions(pieces, self.partitions.len(), is_veiled));
        shares.into_iter().map(share).collect()
    }

    pub(crate) fn pack(&self, codec: &Codec) -> Result<ScanShare> {
        if !self.partitions.iter().flatten().all(|piece| piece.rows.travels(self.inputs())) {
            refuse!(NotSupported, "these rows can be read only here");
        }
        let is_sent = |piece: &&Piece| piece.is_kept && !codec.is_on_trial();
        let sent = self.partitions.iter().flatten().filter(is_sent).map(|piece| &piece.rows);
        Ok(ScanShare {
            description: self.description.clone(),
            fields: self.fields.iter().map(Field::stored).collect(),
            parcel: Some(parcel::pack(sent, Some(self.inputs()))?),
            partitions: self.partitions.iter().map(|pieces| pieces.iter().filter(is_sent).count() as u32).collect(),
            veil: self.veil.as_ref().map(|veil| veil.pack(codec)).transpose()?,
        })
    }

    pub(crate) fn unpack(share: ScanShare, task: &TaskContext, codec: &Codec) -> Result<Self> {
        let fields = share.fields.iter().map(Field::from_stored).collect::<Result<Arc<[Field]>>>()?;
        let mut pieces = parcel::unpack(share.parcel.unwrap_or_default(), &codec.files)?.into_iter().map(Piece::kept);
        let partitions = share.partitions.iter().map(|count| pieces.by_ref().take(*count as usize).collect()).collect();
        let veil = share.veil.map(|veil| Veil::unpack(veil, &fields, task, codec)).transpose()?;
        Ok(Self::of_partitions(share.description, fields, partitions, veil))
    }
}
