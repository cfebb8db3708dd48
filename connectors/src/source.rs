//! One file: its format, and its bytes as text.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use quire_model::{Error, Result, error, refuse};

use crate::Options;
use quire_model::Progress;

pub const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Csv,
    Json,
    Parquet,
}

pub(crate) struct Source {
    pub name: String,
    pub format: Format,
    pub bytes: u64,
    file: Arc<File>,
    is_gzipped: bool,
}

/// Reads a shared file from its start, at a position of its own, so that passes can overlap.
struct Pass {
    file: Arc<File>,
    offset: u64,
    progress: Option<Arc<dyn Progress>>,
}

impl Read for Pass {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = std::os::unix::fs::FileExt::read_at(self.file.as_ref(), buffer, self.offset)?;
        self.offset += count as u64;
        self.progress.iter().for_each(|progress| progress.advance(count as u64));
        Ok(count)
    }
}

/// A copy that can be read more than once, and in any order.
fn spooled(mut once: impl Read) -> io::Result<File> {
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut once, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}

pub(crate) fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
            error!(BadFile, "it is damaged or cut short: {cause}")
        }
        _ => cause.into(),
    }
}

pub(crate) fn not_utf8(line: u64) -> Error {
    error!(
        BadEncoding,
        "line {line} is not UTF-8; name the file's encoding with --encoding, such as --encoding windows-1252"
    )
}

impl Source {
    /// The path `-` is standard input.
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        let file = match path.to_str() {
            Some("-") => spooled(io::stdin())?,
            _ => File::open(path).and_then(|file| if file.metadata()?.is_file() { Ok(file) } else { spooled(file) })?,
        };
        Self::of(file, path.display().to_string(), options)
    }

    /// The end of the name tells the format, if it is a usual one.
    pub fn of(file: File, name: String, options: &Options) -> Result<Self> {
        let bytes = file.metadata()?.len();
        let mut source = Self { name, format: Format::Csv, bytes, file: Arc::new(file), is_gzipped: false };
        source.is_gzipped = head(source.contents(None), 2)? == GZIP_MAGIC;
        let (magic, name) = (head(source.contents(None), 4)?, source.name.to_lowercase());
        let extension = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, extension)| extension);
        source.format = match (magic.as_slice(), extension) {
            (b"PAR1", _) | (_, "parquet") => Format::Parquet,
            (b"PK\x03\x04" | b"\xd0\xcf\x11\xe0", _) => {
                refuse!(BadFile, "it is a workbook or a zip archive; save the sheet as CSV, or unpack it")
            }
            (_, "json" | "jsonl" | "ndjson") => Format::Json,
            (_, "csv" | "tsv") => Format::Csv,
            _ if matches!(head(source.text(options, false), 64)?.trim_ascii_start(), [b'{' | b'[', ..]) => Format::Json,
            _ => Format::Csv,
        };
        if source.format == Format::Parquet && source.is_gzipped {
            (source.file, source.is_gzipped) = (Arc::new(spooled(source.contents(None)).map_err(unreadable)?), false);
        }
        Ok(source)
    }

    fn contents(&self, progress: Option<Arc<dyn Progress>>) -> Box<dyn Read> {
        let pass = Pass { file: self.file.clone(), offset: 0, progress };
        if self.is_gzipped { Box::new(MultiGzDecoder::new(pass)) } else { Box::new(pass) }
    }

    pub fn file(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// The text as UTF-8. Bytes that claim to be UTF-8 pass through unchecked, so that a reader can name their line.
    pub fn text(&self, options: &Options, shows_progress: bool) -> impl BufRead + use<> {
        let contents = self.contents(options.progress.clone().filter(|_| shows_progress));
        let encoding = options.encoding.filter(|encoding| *encoding != encoding_rs::UTF_8);
        let text = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .strip_bom(true)
            .utf8_passthru(true)
            .build(contents);
        BufReader::with_capacity(256 << 10, text)
    }
}

pub(crate) fn head(contents: impl Read, bytes: u64) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    contents.take(bytes).read_to_end(&mut head).map_err(unreadable)?;
    Ok(head)
}
