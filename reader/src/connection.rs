//! What lasts from one statement to the next.

use std::sync::Arc;

use parking_lot::Mutex;
use quire_model::catalog::{Catalog, Level};
use quire_model::settings::Settings;
use quire_model::{CommitId, Result};

use crate::transaction::Transaction;
use crate::visits::Visit;

pub struct Connection {
    pub principal: String,
    defaults: Arc<Settings>,
    pub(crate) state: Mutex<State>,
}

pub(crate) struct State {
    pub settings: Layers,
    pub last_commit: Option<CommitId>,
    pub transaction: Option<Arc<Transaction>>,
    pub transactions_begun: u64,
    pub visit: Option<Arc<Visit>>,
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
    pub(crate) fn new(principal: &str, defaults: Settings) -> Self {
        let defaults = Arc::new(defaults);
        let settings = Layers::of(defaults.clone());
        let state = State { settings, last_commit: None, transaction: None, transactions_begun: 0, visit: None };
        Self { principal: principal.into(), defaults, state: state.into() }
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

    /// Tells the connection's open transaction from its earlier ones.
    pub fn transaction_number(&self) -> Option<u64> {
        let state = self.state.lock();
        state.transaction.as_ref().map(|_| state.transactions_begun)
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
