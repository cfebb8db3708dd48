//! What lasts from one statement to the next.

use std::sync::Arc;

use parking_lot::Mutex;
use quire_model::access::Access;
use quire_model::catalog::{Catalog, Level};
use quire_model::settings::Settings;
use quire_model::{CommitId, Result};

use crate::login::Identity;
use crate::transaction::Transaction;
use quire_store::Visit;

pub struct Connection {
    pub(crate) identity: Arc<Identity>,
    pub(crate) door: &'static str,
    defaults: Arc<Settings>,
    pub(crate) state: Mutex<State>,
}

pub(crate) struct State {
    pub settings: Layers,
    pub last_commit: Option<CommitId>,
    pub transaction: Option<Arc<Transaction>>,
    pub transactions_begun: u64,
    pub visit: Option<Arc<Visit>>,
    /// The rights last worked out, with the catalog's version and the `act_as` that they are for.
    access: Option<(u64, Option<String>, Arc<Access>)>,
}

/// The settings in force, and those that will be once the transaction's `SET LOCAL` has lapsed.
#[derive(Clone)]
pub(crate) struct Layers {
    pub current: Arc<Settings>,
    pub lasting: Arc<Settings>,
}

impl Layers {
    pub fn of(settings: Arc<Settings>) -> Self {
        Self { current: settings.clone(), lasting: settings }
    }
}

impl Connection {
    pub(crate) fn new(identity: Identity, door: &'static str, defaults: Settings) -> Self {
        let defaults = Arc::new(defaults);
        let settings = Layers::of(defaults.clone());
        let state =
            State { settings, last_commit: None, transaction: None, transactions_begun: 0, visit: None, access: None };
        Self { identity: identity.into(), door, defaults, state: state.into() }
    }

    /// Its own rights, or those of the user that it acts as.
    pub(crate) fn access(&self, catalog: &Catalog, act_as: Option<&str>) -> Result<Arc<Access>> {
        self.identity.check(catalog)?;
        if let Some((version, other, access)) = &self.state.lock().access
            && (*version, other.as_deref()) == (catalog.version, act_as)
        {
            return Ok(access.clone());
        }
        let own = self.identity.access(catalog);
        let access = Arc::new(match act_as {
            Some(other) => own.acting_as(&catalog.principals, other)?,
            None => own,
        });
        self.state.lock().access = Some((catalog.version, act_as.map(str::to_owned), access.clone()));
        Ok(access)
    }

    /// The connection's settings, with some changed for one request.
    pub fn settings_with(&self, overrides: &[(String, String)]) -> Result<Arc<Settings>> {
        let mut settings = self.state.lock().settings.current.clone();
        if !overrides.is_empty() {
            Arc::make_mut(&mut settings).set_all(overrides)?;
        }
        Ok(settings)
    }

    /// As in PostgreSQL, a local value lasts until the end of its transaction, which may be the statement itself.
    pub(crate) fn set(&self, catalog: &Catalog, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let value = value.map_or_else(|| self.defaults.get(name), |value| Ok(value.into()))?;
        let mut state = self.state.lock();
        let mut changed = state.settings.clone();
        Arc::make_mut(&mut changed.current).set(name, &value)?;
        if let Some(level) =
            [Level::Namespace, Level::Database, Level::Branch].into_iter().find(|level| level.word() == name)
        {
            catalog.locate(&changed.current.location, level)?;
        }
        if !is_local {
            Arc::make_mut(&mut changed.lasting).set(name, &value)?;
        }
        if !is_local || state.transaction.is_some() {
            state.settings = changed;
        }
        Ok(())
    }

    pub(crate) fn reset_all(&self) {
        self.state.lock().settings = Layers::of(self.defaults.clone());
    }

    /// An idempotency key applies to one commit.
    pub(crate) fn used_key(&self, key: &str) {
        let Layers { current, lasting } = &mut self.state.lock().settings;
        for settings in
            [current, lasting].into_iter().filter(|settings| settings.idempotency_key.as_deref() == Some(key))
        {
            Arc::make_mut(settings).idempotency_key = None;
        }
    }

    pub fn last_commit(&self) -> Option<CommitId> {
        self.state.lock().last_commit
    }

    /// It starts with these settings, and `RESET` goes back to them.
    pub(crate) fn with_defaults(self, defaults: Arc<Settings>) -> Self {
        self.state.lock().settings = Layers::of(defaults.clone());
        Self { defaults, ..self }
    }

    /// Tells the connection's open transaction from its earlier ones.
    pub fn transaction_number(&self) -> Option<u64> {
        let state = self.state.lock();
        state.transaction.as_ref().map(|_| state.transactions_begun)
    }

    /// How many savepoints the open transaction has, between two statements.
    pub fn savepoints(&self) -> Option<usize> {
        self.state.lock().transaction.as_ref().map(|transaction| transaction.savepoints())
    }

    /// Whether an error has left the open transaction able only to roll back.
    pub fn has_failed(&self) -> bool {
        self.state.lock().transaction.as_ref().is_some_and(|transaction| transaction.check().is_err())
    }

    /// For a door that refuses a statement before it is run: any error ends a transaction's chance to commit.
    pub fn fail(&self) {
        self.state.lock().transaction.iter().for_each(|transaction| transaction.fail());
    }
}
