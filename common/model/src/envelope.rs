//! The wrapper of every stored thing: a magic number, a format version, the payload, and a CRC-32 of all three.

use std::ops::Range;

use bytes::Bytes;
use prost::Message;

use crate::{Result, error, refuse};

pub const HEADER_BYTES: usize = 8;
/// The header, and the length of a [directory](Format::seal_with_directory).
pub const HEAD_BYTES: usize = HEADER_BYTES + 4;
pub const CHECKSUM_BYTES: usize = 4;

/// For a thing of any kind and version.
pub fn check_sum(sealed: &[u8], name: &str) -> Result<()> {
    match sealed.split_last_chunk() {
        Some((body, checksum)) if crc32fast::hash(body) == u32::from_le_bytes(*checksum) => Ok(()),
        _ => refuse!(Damaged, "{name} is damaged: its checksum does not match"),
    }
}

/// One kind of stored thing.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    pub magic: [u8; 4],
    pub version: u32,
}

impl Format {
    pub fn seal(self, payload: &[&[u8]]) -> Vec<u8> {
        let payload_bytes: usize = payload.iter().map(|piece| piece.len()).sum();
        let mut sealed = Vec::with_capacity(HEADER_BYTES + payload_bytes + CHECKSUM_BYTES);
        sealed.extend(self.magic);
        sealed.extend(self.version.to_le_bytes());
        payload.iter().for_each(|piece| sealed.extend_from_slice(piece));
        sealed.extend(crc32fast::hash(&sealed).to_le_bytes());
        sealed
    }

    /// Checks the first bytes alone, for a thing that is read in pieces.
    pub fn check_header(self, sealed: &[u8], name: &str) -> Result<()> {
        let Some(version) = sealed.strip_prefix(&self.magic).and_then(|rest| rest.first_chunk()) else {
            refuse!(Damaged, "{name} is damaged: it does not start with its magic number");
        };
        match u32::from_le_bytes(*version) {
            found if found == self.version => Ok(()),
            found => refuse!(NotSupported, "{name} has format version {found}; this build reads {}", self.version),
        }
    }

    /// For a thing whose directory is read whole, and whose body is read in pieces. Also says where the body starts.
    pub fn seal_with_directory(self, directory: &impl Message, body: &[u8]) -> (Bytes, u64) {
        let directory = directory.encode_to_vec();
        let sealed = self.seal(&[&(directory.len() as u32).to_le_bytes(), &directory, body]);
        (sealed.into(), (HEAD_BYTES + directory.len()) as u64)
    }

    /// Where the directory lies, from the first [`HEAD_BYTES`]. The body follows it.
    pub fn locate_directory(self, head: &[u8], name: &str) -> Result<Range<u64>> {
        self.check_header(head, name)?;
        let length = head[HEADER_BYTES..].first_chunk().ok_or_else(|| error!(Damaged, "{name} is cut short"))?;
        Ok(HEAD_BYTES as u64..HEAD_BYTES as u64 + u64::from(u32::from_le_bytes(*length)))
    }

    /// The payload. `name` is for the message if there is none to be had.
    pub fn open(self, sealed: &Bytes, name: &str) -> Result<Bytes> {
        check_sum(sealed, name)?;
        let body = sealed.slice(..sealed.len() - CHECKSUM_BYTES);
        self.check_header(&body, name).map(|()| body.slice(HEADER_BYTES..))
    }

    pub fn encode(self, message: &impl Message) -> Vec<u8> {
        self.seal(&[&message.encode_to_vec()])
    }

    pub fn decode<M: Message + Default>(self, sealed: &Bytes, name: &str) -> Result<M> {
        M::decode(self.open(sealed, name)?).map_err(|cause| error!(Damaged, "{name} is damaged: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Code;

    const FORMAT: Format = Format { magic: *b"TEST", version: 1 };

    #[test]
    fn any_changed_or_missing_byte_is_damage() {
        let sealed = FORMAT.seal(&[b"pay", b"load"]);
        assert_eq!(FORMAT.open(&sealed.clone().into(), "x").unwrap(), "payload");
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 4;
            assert_eq!(FORMAT.open(&changed.into(), "x").unwrap_err().code, Code::Damaged);
            assert_eq!(FORMAT.open(&sealed[..at].to_vec().into(), "x").unwrap_err().code, Code::Damaged);
        }
    }

    #[test]
    fn a_newer_version_is_refused_by_name() {
        let sealed = Format { version: 2, ..FORMAT }.seal(&[]);
        let refusal = FORMAT.open(&sealed.into(), "x").unwrap_err();
        assert_eq!(refusal.to_string(), "[0A000] x has format version 2; this build reads 1");
    }
}
