//! Some rows of a text file, cut into cells. CSV and JSON both come to this, and share everything after it.

pub(crate) const CHUNK_ROWS: usize = 8192;
pub(crate) const CHUNK_BYTES: usize = 2 << 20;
/// One row's text, which must fit one message to the server.
pub(crate) const MAX_ROW_BYTES: usize = 96 << 20;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Null,
    /// A cell of a CSV file, which could be anything.
    Bare,
    /// A JSON string, without its quotes and escapes.
    Text,
    /// A JSON number, `true` or `false`.
    Scalar,
    /// A JSON array or object.
    Nested,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Cell {
    pub start: u32,
    pub end: u32,
    pub kind: Kind,
}

#[derive(Default)]
pub(crate) struct Chunk {
    pub text: String,
    /// By the file's columns, as far as they have been seen. Each has one cell a row.
    pub columns: Vec<Vec<Cell>>,
    /// Where each row starts.
    pub lines: Vec<u64>,
}

impl Chunk {
    /// A column's cells with their kinds, and `None` for NULL.
    pub fn cells(&self, column: usize) -> impl Iterator<Item = Option<(&str, Kind)>> + Clone {
        let cell = |cell: &Cell| {
            (cell.kind != Kind::Null).then(|| (&self.text[cell.start as usize..cell.end as usize], cell.kind))
        };
        self.columns[column].iter().map(cell)
    }
}

pub(crate) trait Chunks {
    fn next_chunk(&mut self) -> quire_model::Result<Option<Chunk>>;
    /// The names of the columns so far.
    fn names(&self) -> &[String];
}
