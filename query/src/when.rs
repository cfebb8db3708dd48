//! Which times a table is read at: from its own clauses, else from its statement's, else from the settings.

use std::borrow::Cow;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use datafusion::sql::sqlparser::ast::Expr;
use quire_model::convert::convert;
use quire_model::{Code, CommitId, Moment, Period, Result, Timestamp, Type, Window, error, refuse};
use quire_proto::Right;
use quire_store::Snapshot;

use crate::Scope;
use crate::plan::constant;
use crate::syntax::{Axis, Span};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum SystemTime {
    At(Moment),
    During(Period),
}

/// With no system time, the present. With no valid time, the system time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct When {
    system: Option<SystemTime>,
    valid: Option<Period>,
}

impl When {
    pub fn valid(period: Period) -> Self {
        Self { system: None, valid: Some(period) }
    }

    /// On both axes.
    pub fn at(time: Timestamp) -> Self {
        Self { system: Some(SystemTime::At(Moment::Time(time))), valid: None }
    }

    pub fn names_valid_time(self) -> bool {
        self.valid.is_some()
    }

    pub fn of_statement(scope: &Scope) -> Result<Self> {
        Ok(match &scope.as_of {
            Some(span) => Self { system: Some(system_time(scope, span)?), valid: None },
            None => Self {
                system: scope.settings.system_time.map(SystemTime::At),
                valid: scope.settings.valid_time.map(Period::at),
            },
        })
    }

    /// These times, but for the axes that the clauses name.
    pub fn with(mut self, scope: &Scope, clauses: &[(Axis, Span)]) -> Result<Self> {
        for (axis, span) in clauses {
            match axis {
                Axis::System => self.system = Some(system_time(scope, span)?),
                Axis::Valid => self.valid = Some(period(scope, span)?),
                Axis::Portion => refuse!(Syntax, "FOR PORTION OF belongs on the table of an UPDATE or a DELETE"),
            }
        }
        Ok(self)
    }

    pub fn without_valid_time(self) -> Self {
        Self { valid: None, ..self }
    }

    /// What it takes to read a table at these times.
    pub fn rights(self) -> &'static [Right] {
        if self == Self::default() { &[Right::Select] } else { &[Right::Select, Right::History] }
    }

    pub fn is_point(self) -> bool {
        !matches!(self.system, Some(SystemTime::During(_))) && self.valid.is_none_or(Period::is_instant)
    }

    /// Whether a later commit could change what it shows.
    pub fn is_open(self) -> bool {
        matches!(self.system, None | Some(SystemTime::During(Period { to: Timestamp::NEVER, .. })))
    }

    /// The window, and a snapshot that holds it.
    pub async fn resolve(self, scope: &Scope) -> Result<(Window, Cow<'_, Snapshot>)> {
        let own = &scope.branch()?.snapshot;
        let (system, snapshot) = match self.system {
            None => return Ok((Window::latest(self.valid.unwrap_or(Period::at(own.present()))), Cow::Borrowed(own))),
            Some(SystemTime::At(moment)) => {
                settled(scope, moment).await.map(|(time, snapshot)| (Period::at(time), snapshot))?
            }
            Some(SystemTime::During(Period { from, to: Timestamp::NEVER })) => {
                let snapshot = if from <= own.now { own.clone() } else { settled(scope, Moment::Time(from)).await?.1 };
                (Period { from, to: snapshot.present().next() }, snapshot)
            }
            Some(SystemTime::During(period)) => match settled(scope, Moment::Time(period.to.previous())).await {
                Err(future) if future.code == Code::BadParameter => {
                    refuse!(BadParameter, "system time {} is in the future; TO NULL reads up to now", period.to)
                }
                settled => (period, settled?.1),
            },
        };
        Ok((Window { system, valid: self.valid }, Cow::Owned(snapshot)))
    }
}

/// The moment's time, and a snapshot whose answers about that time no crash or clock can change.
pub async fn settled(scope: &Scope, moment: Moment) -> Result<(Timestamp, Snapshot)> {
    let (branch, files) = (scope.branch()?, &scope.engine.files);
    if let Moment::Commit(commit) = moment {
        scope.notes.read_as_of(commit);
    }
    let time = match moment {
        Moment::Time(time) => time,
        Moment::Commit(commit) if commit <= branch.snapshot.head => time_of(&branch.snapshot, commit, files).await?,
        Moment::Commit(commit) => time_of(&branch.copies.snapshot(branch.id).await?, commit, files).await?,
    };
    if time <= branch.snapshot.settled {
        return Ok((time, branch.snapshot.clone()));
    }
    let later = branch.copies.snapshot_through(branch.id, time).await?;
    if time > later.settled {
        refuse!(BadParameter, "system time {time} is in the future: the server's time is {}", later.now);
    }
    Ok((time, later))
}

pub(crate) async fn time_of(snapshot: &Snapshot, commit: CommitId, files: &quire_store::Files) -> Result<Timestamp> {
    let time = snapshot.time_of(commit, files).await?;
    time.ok_or_else(|| {
        error!(BadParameter, "the branch has no commit {commit}; system.commits lists those that it has")
    })
}

fn system_time(scope: &Scope, span: &Span) -> Result<SystemTime> {
    Ok(match span {
        Span::AsOfCommit(number) => SystemTime::At(Moment::Commit(commit(scope, number)?)),
        Span::AsOf(_) => SystemTime::At(Moment::Time(period(scope, span)?.from)),
        _ => SystemTime::During(period(scope, span)?),
    })
}

pub(crate) fn commit(scope: &Scope, number: &Expr) -> Result<CommitId> {
    match value(scope, number, &Type::Int, 0)?.map(u64::try_from) {
        Some(Ok(number)) => Ok(CommitId(number)),
        _ => refuse!(BadParameter, "a commit's number cannot be NULL or negative"),
    }
}

pub(crate) fn period(scope: &Scope, span: &Span) -> Result<Period> {
    let start = |time| {
        let time = value(scope, time, &Type::Timestamptz, 0)?;
        time.map(Timestamp).ok_or_else(|| error!(BadParameter, "only the time after TO may be NULL"))
    };
    match span {
        Span::All => Ok(Period::ALL),
        Span::AsOf(time) | Span::AsOfCommit(time) => start(time).map(Period::at),
        Span::Between(ends) => {
            let [from, to] = ends.as_ref();
            let period =
                Period { from: start(from)?, to: Timestamp::end(value(scope, to, &Type::Timestamptz, i64::MAX)?) };
            if period.is_empty() {
                refuse!(BadValue, "the period from {} to {} is empty or reversed", period.from, period.to);
            }
            Ok(period)
        }
    }
}

/// A time or a number. A statement that is only described has no parameters, and gets `stand_in`.
fn value(scope: &Scope, written: &Expr, ty: &Type, stand_in: i64) -> Result<Option<i64>> {
    if scope.is_described {
        return Ok(Some(stand_in));
    }
    let given = constant(scope, written, "a time or a commit")?;
    if *ty == Type::Timestamptz && given.data_type().is_numeric() {
        refuse!(TypeMismatch, "a time is needed, not a number; for a commit, write AS OF COMMIT");
    }
    if *ty == Type::Int && given.data_type().is_numeric() && !given.data_type().is_integer() {
        refuse!(TypeMismatch, "a commit's number is a whole number");
    }
    let values = convert(&given, ty)?;
    Ok(values.is_valid(0).then(|| match values.as_primitive_opt::<Int64Type>() {
        Some(numbers) => numbers.value(0),
        None => values.as_primitive::<TimestampMicrosecondType>().value(0),
    }))
}
