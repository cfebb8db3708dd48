//! What a statement is, once it has been parsed.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{Expr, Query, SelectItem, TableWithJoins};
use quire_index::vector::Metric;
use quire_model::catalog::Level;
use quire_model::streams::ConsumerKind;
use quire_model::{CommitId, Field};

use super::{Control, Deriving, Governing, Span, Streaming, Wire};

#[derive(Debug, Clone)]
pub enum Statement {
    Query(Select),
    Explain {
        query: Select,
        analyze: bool,
        verbose: bool,
    },
    Write(Write),
    /// Makes a table of a query's rows, or of the rows that come with the request.
    Fill(Fill),
    Define(Definition),
    /// With no value, the setting goes back to its default.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    ResetAll,
    Show(Option<String>),
    Info(Subject),
    Transaction(Control),
    Flush,
    Compact,
    WaitForIndexer,
    VerifyAudit,
    /// `BACKUP [EXCEPT $1]`: the pieces of a backup, less the files whose paths are lines of the parameter.
    Backup,
    /// `CANCEL QUERY`, with the id.
    Cancel(Box<Expr>),
    /// `ALTER CLUSTER ADD` or `REMOVE`.
    ChangeNodes {
        node: String,
        adds: bool,
    },
    /// What the commits after one, and through another, did to a table. Only a watch makes it.
    Changes {
        table: String,
        after: CommitId,
        through: CommitId,
    },
    /// Text with no statement in it, or with one that leaves Quire nothing to do.
    Empty,
}

impl Statement {
    /// Whether it reads tables, as its rows are read.
    pub fn is_query(&self) -> bool {
        matches!(self, Self::Query(_) | Self::Explain { .. } | Self::Changes { .. } | Self::Backup)
    }

    /// Whether its result is more than a write's count.
    pub fn returns_rows(&self) -> bool {
        match self {
            Self::Write(write) => write.returning.is_some(),
            other => other.is_query() || matches!(other, Self::Show(_) | Self::Info(_) | Self::VerifyAudit),
        }
    }

    /// Whether it changes what is stored or defined.
    pub fn writes(&self) -> bool {
        matches!(
            self,
            Self::Write(_) | Self::Fill(_) | Self::Define(_) | Self::Flush | Self::Compact | Self::ChangeNodes { .. }
        )
    }

    pub fn changes_settings(&self) -> bool {
        matches!(self, Self::Set { .. } | Self::ResetAll)
            || matches!(self, Self::Query(select) if !select.sets.is_empty())
    }
}

/// What `INFO` is for.
#[derive(Debug, Clone)]
pub enum Subject {
    Database,
    Table(String),
    /// One consumer, or all of a kind.
    Consumers(ConsumerKind, Option<String>),
}

#[derive(Debug, Clone)]
pub struct Select {
    pub query: Box<Query>,
    pub with_provenance: bool,
    /// The arguments of its calls of `set_config`.
    pub sets: Vec<[Expr; 3]>,
    pub memo: Arc<crate::shortcut::Memo>,
}

#[derive(Debug, Clone)]
pub struct Write {
    pub table: String,
    pub alias: Option<String>,
    pub action: Action,
    /// The valid time that an update or a delete acts on, if not from its commit on.
    pub portion: Option<Box<Span>>,
    pub returning: Option<Vec<SelectItem>>,
}

impl Write {
    pub fn of(table: String, action: Action) -> Self {
        Self { table, alias: None, action, portion: None, returning: None }
    }
}

#[derive(Debug, Clone)]
pub enum Action {
    Insert {
        fields: Vec<String>,
        source: Source,
        on_conflict: OnConflict,
    },
    Update {
        change: Assignments,
        from: Vec<TableWithJoins>,
    },
    Delete {
        condition: Option<Box<Expr>>,
        using: Vec<TableWithJoins>,
    },
    /// Deletes every row of the table and of these others.
    Truncate(Vec<String>),
    /// Leases a topic's next messages. Its write has a `returning`, which is empty.
    Read {
        group: String,
        limit: Box<Expr>,
    },
    /// `ACK`, or else `NACK`.
    Answer {
        group: String,
        offsets: Vec<Expr>,
        acknowledges: bool,
    },
    /// Only a consumer makes it.
    Consume(Arc<crate::write::Batch>),
}

#[derive(Debug, Clone)]
pub enum Source {
    Values(Vec<Vec<Expr>>),
    Query(Box<Query>),
}

#[derive(Debug, Clone)]
pub enum OnConflict {
    Refuse,
    Replace,
    ReplaceUntilNext,
    /// With no fields, a conflict on any key or unique index.
    DoNothing(Vec<String>),
    DoUpdate(Vec<String>, Assignments),
}

#[derive(Debug, Clone)]
pub struct Assignments {
    pub values: Vec<(String, Expr)>,
    pub condition: Option<Box<Expr>>,
}

#[derive(Debug, Clone)]
pub struct Fill {
    pub table: String,
    /// Without one, the rows come with the request.
    pub query: Option<Box<Query>>,
    pub creates: bool,
    pub if_exists: IfExists,
    /// The key of a table that is created.
    pub key: Vec<String>,
    pub upserts: bool,
}

impl Fill {
    /// Of a table that exists, with the rows that come with the request.
    pub fn appending(table: String, upserts: bool) -> Self {
        Self { table, query: None, creates: false, if_exists: IfExists::Append, key: Vec::new(), upserts }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IfExists {
    Refuse,
    Skip,
    Append,
    Replace,
}

#[derive(Debug, Clone)]
pub enum Definition {
    Container {
        level: Level,
        name: String,
        if_not_exists: bool,
    },
    Branch {
        name: String,
        source: Option<String>,
        if_not_exists: bool,
    },
    DropContainer {
        level: Level,
        name: String,
        if_exists: bool,
    },
    Table {
        name: String,
        is_collection: bool,
        parts: Vec<Alteration>,
        if_not_exists: bool,
    },
    View {
        name: String,
        columns: Vec<String>,
        /// As it was written.
        query: String,
        is_materialized: bool,
        if_exists: IfExists,
    },
    DropRelations {
        names: Vec<String>,
        /// As it was written, such as `table` or `materialized view`.
        kind: &'static str,
        if_exists: bool,
        cascade: bool,
    },
    Alter {
        table: String,
        alterations: Vec<Alteration>,
        if_exists: bool,
    },
    Govern(Governing),
    Stream(Streaming),
    Derive(Deriving),
    DropModel {
        name: String,
        if_exists: bool,
    },
    Analyzer {
        name: String,
        filters: Vec<String>,
        if_not_exists: bool,
    },
    DropAnalyzer {
        name: String,
        if_exists: bool,
    },
    /// `DROP INDEX` with no table named.
    DropIndex {
        name: String,
        if_exists: bool,
    },
}

#[derive(Debug, Clone)]
pub enum Alteration {
    AddField { field: Field, constraints: Vec<Alteration>, if_not_exists: bool },
    Embed { name: String, source: String, model: String, if_exists: IfExists },
    DropField { name: String, if_exists: bool },
    RenameField { from: String, to: String },
    Rename(String),
    SetNotNull { field: String, not_null: bool },
    SetDefault { field: String, default: Option<String> },
    SetAnalyzer { field: String, analyzer: Option<String> },
    AddCheck { name: Option<String>, condition: String },
    AddIndex { name: Option<String>, fields: Vec<String>, kind: IndexKind, if_not_exists: bool },
    DropConstraint { name: String, if_exists: bool },
    DropIndex { name: String, if_exists: bool },
    RenameConstraint { from: String, to: String },
    StorageOptions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IndexKind {
    Plain,
    Unique,
    Primary,
    Text,
    Vector(Metric),
}

#[derive(Debug)]
pub struct Parsed {
    pub text: String,
    pub statement: Statement,
    /// From `PURPOSE 'name'` before it.
    pub purpose: Option<String>,
    pub as_of: Option<Arc<Span>>,
    /// In the order in which clients bind them, each as it was written: `$1`, or `name` for `$name`.
    pub parameters: Vec<String>,
    /// Its first word, and for a definition the kind, in capitals: `VACUUM`, `DROP TABLE`.
    pub verb: String,
    pub wire: Option<Wire>,
}

impl Parsed {
    /// A statement that a door has made of a call, with a text to know it by.
    pub fn of(text: String, statement: Statement) -> Self {
        Self { text, statement, purpose: None, as_of: None, parameters: Vec::new(), verb: String::new(), wire: None }
    }
}
