//! The one error type. Its text starts with its SQLSTATE, on every door.

use std::{fmt, io};

use arrow::error::ArrowError;
use quire_proto::Refusal;

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($name:ident = $sqlstate:literal,)*) => {
        /// PostgreSQL's error conditions, as far as Quire raises them.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Code { $($name,)* }

        impl Code {
            pub fn sqlstate(self) -> &'static str {
                match self { $(Self::$name => $sqlstate,)* }
            }

            pub fn from_sqlstate(sqlstate: &str) -> Option<Self> {
                match sqlstate { $($sqlstate => Some(Self::$name),)* _ => None }
            }
        }
    };
}

codes! {
    // The caller changes the statement.
    NotSupported = "0A000",
    Protocol = "08P01",
    Cardinality = "21000",
    InTransaction = "25001",
    ReadOnly = "25006",
    NoTransaction = "25P01",
    TransactionFailed = "25P02",
    TransactionExpired = "25P03",
    UnknownSavepoint = "3B001",
    UnknownHandle = "26000",
    UnknownCursor = "34000",
    BadGrant = "0LP01",
    DependedOn = "2BP01",
    UnknownDatabase = "3D000",
    Syntax = "42601",
    Denied = "42501",
    BadName = "42602",
    NameTooLong = "42622",
    DuplicateField = "42701",
    AmbiguousField = "42702",
    UnknownField = "42703",
    UnknownObject = "42704",
    Grouping = "42803",
    Windowing = "42P20",
    TypeMismatch = "42804",
    WrongKind = "42809",
    UnknownFunction = "42883",
    Generated = "428C9",
    UnknownTable = "42P01",
    UnknownParameter = "42P02",
    DuplicateCursor = "42P03",
    DuplicateHandle = "42P05",
    Exists = "42P07",
    BadReference = "42P10",
    BadDefinition = "42P16",
    BadStatement = "42000",
    Limit = "54000",
    TooComplex = "54001",
    TooManyFields = "54011",
    InUse = "55006",
    NotYetSet = "55000",
    FixedSetting = "55P02",
    // The caller changes the data.
    BadValue = "22000",
    TooLong = "22001",
    OutOfRange = "22003",
    BadTime = "22007",
    TimeOutOfRange = "22008",
    DivisionByZero = "22012",
    BadRegex = "2201B",
    BadLimit = "2201W",
    BadOffset = "2201X",
    BadEncoding = "22021",
    BadParameter = "22023",
    BadText = "22P02",
    BadBinary = "22P03",
    BadFile = "22P04",
    Null = "23502",
    DuplicateKey = "23505",
    CheckFailed = "23514",
    WrongLogin = "28P01",
    // The caller may try again.
    Conflict = "40001",
    OutcomeUnknown = "40003",
    ConnectionLost = "08006",
    QueueFull = "53000",
    DiskFull = "53100",
    OutOfMemory = "53200",
    TooManyConnections = "53300",
    Cancelled = "57014",
    Unavailable = "57P03",
    // An operator looks.
    Io = "58030",
    Internal = "XX000",
    Damaged = "XX001",
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// The row of the input that caused it, from 0, so that a loader can name the line.
    pub row: Option<u64>,
}

/// Makes an [`Error`] from the name of a [`Code`] and a format string.
#[macro_export]
macro_rules! error {
    ($code:ident, $($format:tt)*) => { $crate::Error::new($crate::Code::$code, format!($($format)*)) };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! refuse {
    ($($words:tt)*) => { return Err($crate::error!($($words)*).into()) };
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), row: None }
    }

    /// Puts the place where it happened before the message.
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    pub fn at_row(mut self, row: usize) -> Self {
        self.row = Some(row as u64);
        self
    }

    /// Whether a write may be refused like this for what one of its rows holds, and pass without that row.
    pub fn is_of_rows(&self) -> bool {
        let class = &self.code.sqlstate()[..2];
        ["22", "23", "54"].contains(&class)
            || (self.row.is_some() && [Code::Denied, Code::TypeMismatch].contains(&self.code))
    }

    /// Counts the row from the start of the whole input, of which `earlier` rows came before its batch.
    pub fn after_rows(mut self, earlier: u64) -> Self {
        self.row = self.row.map(|row| row + earlier);
        self
    }

    /// Puts the number of its row, if it has one, before the message.
    pub fn located(self) -> Self {
        match self.row {
            Some(row) => self.within(format_args!("row {}", row + 1)),
            None => self,
        }
    }

    /// Reads back what `Display` wrote.
    pub fn from_text(text: &str) -> Option<Self> {
        let (sqlstate, message) = text.strip_prefix('[')?.split_once("] ")?;
        Some(Self::new(Code::from_sqlstate(sqlstate)?, message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {}", self.code.sqlstate(), self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { sqlstate: error.code.sqlstate().into(), message: error.message }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(Code::from_sqlstate(&refusal.sqlstate).unwrap_or(Code::Internal), refusal.message)
    }
}

impl Error {
    /// The first of our own errors or of the system's along a library error's chain of causes.
    pub fn cause_of(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |error| error.source()).find_map(|cause| {
            let ours = cause.downcast_ref::<Self>().cloned();
            ours.or_else(|| cause.downcast_ref::<io::Error>().map(Self::from_io))
        })
    }

    fn from_io(error: &io::Error) -> Self {
        if let Some(ours) = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return ours.clone();
        }
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
                error!(DiskFull, "the disk is full: {error}")
            }
            _ => error!(Io, "{error}"),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::from_io(&error)
    }
}

impl From<&ArrowError> for Error {
    fn from(error: &ArrowError) -> Self {
        if let Some(cause) = Self::cause_of(error) {
            return cause;
        }
        match error {
            ArrowError::DivideByZero => error!(DivisionByZero, "division by zero"),
            ArrowError::ArithmeticOverflow(cause) => error!(OutOfRange, "value out of range: {cause}"),
            ArrowError::InvalidArgumentError(cause) if cause.contains("too large") || cause.contains("too small") => {
                error!(OutOfRange, "{cause}")
            }
            ArrowError::CastError(cause) | ArrowError::ParseError(cause) => error!(BadText, "{cause}"),
            ArrowError::OffsetOverflowError(_) => error!(Limit, "a batch of values is larger than 2 GiB"),
            ArrowError::NotYetImplemented(cause) => error!(NotSupported, "{cause}"),
            ArrowError::MemoryError(cause) => error!(OutOfMemory, "{cause}"),
            other => error!(BadValue, "{other}"),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::from(&error)
    }
}
