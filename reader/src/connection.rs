//! What lasts from one statement to the next.

use std::sync::Arc;

use parking_lot::Mutex;
use quire_model::catalog::{Catalog, Level};
use quire_model::settings::Settings;
use quire_model::{CommitId, Result};

pub struct Connection {
    pub principal: String,
    defaults: Arc<Settings>,
    settings: Mutex<Arc<Settings>>,
    last_commit: Mutex<Option<CommitId>>,
}

impl Connection {
    pub(crate) fn new(principal: &str, defaults: Settings) -> Self {
        let defaults = Arc::new(defaults);
        Self {
            principal: principal.into(),
            settings: Mutex::new(defaults.clone()),
            defaults,
            last_commit: Mutex::default(),
        }
    }

    /// The connection's settings, with some changed for one request.
    pub fn settings_with(&self, overrides: &[(String, String)]) -> Result<Arc<Settings>> {
        let mut settings = self.settings.lock().clone();
        if !overrides.is_empty() {
            Arc::make_mut(&mut settings).set_all(overrides)?;
        }
        Ok(settings)
    }

    /// As in PostgreSQL, a local value lasts until the end of its transaction, which here is the statement itself.
    pub(crate) fn set(&self, catalog: &Catalog, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let mut settings = self.settings.lock();
        let mut changed = settings.as_ref().clone();
        changed.set(name, &value.map_or_else(|| self.defaults.get(name), |value| Ok(value.into()))?)?;
        if let Some(level) =
            [Level::Namespace, Level::Database, Level::Branch].into_iter().find(|level| level.word() == name)
        {
            catalog.locate(&changed.location, level)?;
        }
        if !is_local {
            *settings = Arc::new(changed);
        }
        Ok(())
    }

    pub(crate) fn reset_all(&self) {
        *self.settings.lock() = self.defaults.clone();
    }

    pub(crate) fn last_commit(&self) -> Option<CommitId> {
        *self.last_commit.lock()
    }

    pub(crate) fn committed(&self, commit: CommitId) {
        *self.last_commit.lock() = Some(commit);
    }
}
