//! What `SET`, `USE` and the `x-quire-*` headers change.

use std::time::Duration;

use crate::catalog::{DEFAULT, MAIN};
use crate::names::{shown, suggestion};
use crate::{Error, Result, error, limits, refuse};

pub const NAMES: [&str; 10] = [
    "namespace",
    "database",
    "branch",
    "durability",
    "source",
    "collector",
    "confidence",
    "classification",
    "statement_timeout",
    "result_cache",
];

/// Settings of features that are not built. To accept one would promise what it does not do.
const NOT_BUILT: [&str; 6] = ["purpose", "act_as", "system_time", "valid_time", "idempotency_key", "approximate"];

/// From lowest to highest.
pub const CLASSIFICATIONS: [&str; 4] = ["public", "internal", "confidential", "secret"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub namespace: String,
    pub database: String,
    pub branch: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Sync,
    Async,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub location: Location,
    pub durability: Durability,
    pub source: String,
    pub collector: String,
    pub confidence: f64,
    pub classification: String,
    pub statement_timeout: Option<Duration>,
    pub result_cache: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            location: Location { namespace: DEFAULT.into(), database: DEFAULT.into(), branch: MAIN.into() },
            durability: Durability::Sync,
            source: "quire".into(),
            collector: "quire".into(),
            confidence: 1.0,
            classification: "internal".into(),
            statement_timeout: None,
            result_cache: true,
        }
    }
}

impl Settings {
    /// Checks and sets one value. Whether a named namespace, database or branch exists is for the caller to check.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if value.len() > limits::SETTING_BYTES {
            refuse!(Limit, "the value of a setting is at most {} bytes", limits::SETTING_BYTES);
        }
        let wanted = |what: &str| error!(BadParameter, "{name} is {what}, not {}", shown(value));
        let word = value.to_lowercase();
        match name {
            "namespace" => {
                self.location = Location { namespace: value.into(), database: DEFAULT.into(), branch: MAIN.into() };
            }
            "database" => (self.location.database, self.location.branch) = (value.into(), MAIN.into()),
            "branch" => self.location.branch = value.into(),
            "durability" if word == "sync" => self.durability = Durability::Sync,
            "durability" if word == "async" => self.durability = Durability::Async,
            "durability" => return Err(wanted("sync or async")),
            "source" => self.source = value.into(),
            "collector" => self.collector = value.into(),
            "confidence" => {
                let confidence = value.parse().ok().filter(|confidence| (0.0..=1.0).contains(confidence));
                self.confidence = confidence.ok_or_else(|| wanted("a number from 0 to 1"))?;
            }
            "classification" if CLASSIFICATIONS.contains(&word.as_str()) => self.classification = word,
            "classification" => return Err(wanted("public, internal, confidential or secret")),
            "statement_timeout" => {
                // As in PostgreSQL, a bare number is milliseconds and zero is no limit.
                let timeout = value.parse().map(Duration::from_millis).or_else(|_| humantime::parse_duration(value));
                let timeout = timeout.map_err(|_| wanted("a duration such as '30s'"))?;
                self.statement_timeout = (!timeout.is_zero()).then_some(timeout);
            }
            "result_cache" => {
                self.result_cache = crate::convert::text::boolean(value).ok_or_else(|| wanted("on or off"))?;
            }
            _ => return Err(unknown(name)),
        }
        Ok(())
    }

    /// The value, in a form that [`Settings::set`] takes.
    pub fn get(&self, name: &str) -> Result<String> {
        Ok(match name {
            "namespace" => self.location.namespace.clone(),
            "database" => self.location.database.clone(),
            "branch" => self.location.branch.clone(),
            "durability" => if self.durability == Durability::Sync { "sync" } else { "async" }.into(),
            "source" => self.source.clone(),
            "collector" => self.collector.clone(),
            "confidence" => self.confidence.to_string(),
            "classification" => self.classification.clone(),
            "statement_timeout" => {
                self.statement_timeout.map_or("0".into(), |timeout| humantime::format_duration(timeout).to_string())
            }
            "result_cache" => if self.result_cache { "on" } else { "off" }.into(),
            _ => return Err(unknown(name)),
        })
    }

    /// Sets several values, the widest place first, since choosing a namespace or database resets what lies in it.
    pub fn set_all(&mut self, values: &[(String, String)]) -> Result<()> {
        let mut values: Vec<_> = values.iter().collect();
        values.sort_by_key(|(name, _)| NAMES.iter().position(|known| known == name));
        values.into_iter().try_for_each(|(name, value)| self.set(name, value))
    }
}

fn unknown(name: &str) -> Error {
    if NOT_BUILT.contains(&name) {
        return error!(NotSupported, "the setting {name} is not supported yet");
    }
    error!(UnknownObject, "setting {} does not exist{}", shown(name), suggestion(name, NAMES))
}
