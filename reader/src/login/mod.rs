//! Turns a proof of who is calling into a connection. A failure is recorded, and tells the caller nothing.

mod identity;
mod oidc;
mod throttle;

use std::net::IpAddr;

use quire_model::catalog::ROOT;
use quire_model::settings::Settings;
use quire_model::threads::{CORES, blocking};
use quire_model::{Error, Result, names, password};
use quire_proto::Verifier;
use tokio::sync::Semaphore;
use tokio::time::sleep_until;

pub(crate) use self::identity::Identity;
use self::identity::wrong_login;
pub use self::oidc::{Issuer, is_token};
use self::throttle::Throttle;
use crate::{Connection, Reader};

/// Of a name that failed to log in, as it is counted and recorded.
const MAX_NAME_BYTES: usize = 256;

pub enum Proof {
    /// The password may be a token.
    Password {
        user: String,
        password: String,
    },
    Token(String),
    /// The messages of a SCRAM exchange, and the client's proof over them.
    Scram {
        user: String,
        messages: String,
        proof: Vec<u8>,
    },
    /// From a client certificate that the door has verified. `expires` is in seconds since 1970.
    Certificate {
        user: String,
        expires: u64,
    },
}

/// The door and the client are the default source and collector of what a connection writes.
pub struct Origin {
    pub door: &'static str,
    pub client: String,
    pub address: IpAddr,
}

pub(crate) struct Logins {
    issuer: Option<Issuer>,
    throttle: Throttle,
    /// Few passwords are checked at once, so a burst of guesses meets the throttle, and leaves cores for statements.
    checking: Semaphore,
}

impl Logins {
    pub fn new(issuer: Option<Issuer>) -> Self {
        Self { issuer, throttle: Throttle::default(), checking: Semaphore::new(*CORES) }
    }
}

impl Reader {
    pub async fn log_in(&self, proof: Proof, origin: Origin) -> Result<Connection> {
        self.lease.held().await?;
        let tried = match &proof {
            Proof::Password { user, .. } | Proof::Scram { user, .. } | Proof::Certificate { user, .. }
                if !user.is_empty() && !is_token(user) =>
            {
                Some(user[..user.floor_char_boundary(MAX_NAME_BYTES)].to_owned())
            }
            _ => None,
        };
        let identity = match proof {
            Proof::Password { user, password } if self.logins.issuer.is_some() && is_token(&password) => {
                self.by_token(&password, &user, origin.address).await
            }
            Proof::Password { user, password } => {
                let matches = move |verifier: Option<&Verifier>| password::matches(verifier, &password);
                self.by_password(user, matches, (tried.clone(), origin.address)).await
            }
            Proof::Scram { user, messages, proof } => {
                let matches = move |verifier: Option<&Verifier>| {
                    password::is_proved(verifier.unwrap_or(&Verifier::default()), &messages, &proof)
                };
                self.by_password(user, matches, (tried.clone(), origin.address)).await
            }
            Proof::Token(token) => self.by_token(&token, "", origin.address).await,
            Proof::Certificate { user, expires } => Identity::of_user(&self.catalog(), &user, Some(expires)),
        };
        let identity = identity.map_err(|refusal| self.failed_login(tried, origin.door, refusal))?;
        Ok(self.connect(identity, origin.door, origin.client))
    }

    /// What a SCRAM exchange with this user is to go by. `None` if the user should be asked for a token, which
    /// SCRAM cannot carry: there is an issuer, and no password by that name.
    pub async fn challenge(&self, user: &str) -> Result<Option<Verifier>> {
        let catalog = self.latest_catalog().await?;
        let verifier = |name| catalog.principals.user(name).and_then(|user| user.stored.password.clone());
        let decoy = || password::decoy(&verifier(ROOT).unwrap_or_default().server_key, user);
        Ok(verifier(user).or_else(|| self.logins.issuer.is_none().then(decoy)))
    }

    /// Gives a new connection the settings that it has asked for, if it may have them.
    pub async fn start_with(&self, connection: Connection, settings: &[(String, String)]) -> Result<Connection> {
        let scope = self.catalog_scope(&connection, settings).await?;
        scope.branch().map_err(|refusal| self.refuse(&connection, "", settings, refusal))?;
        Ok(connection.with_defaults(scope.settings))
    }

    /// A connection with no login, for the process that owns the data folder.
    pub fn trust(&self, user: &str, door: &'static str, client: &str) -> Result<Connection> {
        Ok(self.connect(Identity::of_user(&self.catalog(), user, None)?, door, client.into()))
    }

    /// For a door that keeps connections: it ends one that this refuses.
    pub fn readmit(&self, connection: &Connection) -> Result<()> {
        let Connection { identity, door, .. } = connection;
        identity.check(&self.catalog()).map_err(|ended| self.failed_login(Some(identity.name.to_string()), door, ended))
    }

    fn connect(&self, identity: Identity, door: &'static str, client: String) -> Connection {
        Connection::new(identity, door, Settings { source: door.into(), collector: client, ..self.defaults.clone() })
    }

    fn failed_login(&self, name: Option<String>, door: &'static str, refusal: Error) -> Error {
        self.login_trail(name, door).refused(refusal)
    }

    async fn by_password(
        &self,
        user: String,
        matches: impl FnOnce(Option<&Verifier>) -> bool + Send + 'static,
        guesser: throttle::Guesser,
    ) -> Result<Identity> {
        let Logins { throttle, checking, .. } = &self.logins;
        let mut _checking = checking.acquire().await;
        if let Some(turn) = throttle.turn(&guesser)? {
            drop(_checking);
            sleep_until(turn).await;
            _checking = checking.acquire().await;
        }
        let catalog = self.catalog();
        let check = move || {
            let verifier = catalog.principals.user(&user).and_then(|user| user.stored.password.as_ref());
            if matches(verifier) { Identity::of_user(&catalog, &user, None) } else { Err(wrong_login()) }
        };
        let identity = blocking(check).await;
        match identity {
            Ok(_) => throttle.succeeded(&guesser),
            Err(_) => throttle.failed(guesser),
        }
        identity
    }

    /// A token cannot be guessed, so a good one is never kept waiting by bad ones.
    async fn by_token(&self, token: &str, given_name: &str, address: IpAddr) -> Result<Identity> {
        let claims = match &self.logins.issuer {
            Some(issuer) if is_token(token) => {
                issuer.verify(token).await.inspect_err(|why| tracing::info!(why, "a token was refused")).ok()
            }
            _ => None,
        };
        let catalog = self.catalog();
        let identity = claims.and_then(|oidc::Claims { subject, roles, expires }| {
            let is_meant = given_name == subject || catalog.principals.user(given_name).is_none();
            let is_usable = is_meant && subject != ROOT && names::check(&subject).is_ok();
            Identity::vouched_for(&catalog, &subject, roles, Some(expires)).ok().filter(|_| is_usable)
        });
        if identity.is_none() {
            self.logins.throttle.failed((None, address));
            if let Ok(Some(turn)) = self.logins.throttle.turn(&(None, address)) {
                sleep_until(turn).await;
            }
        }
        identity.ok_or_else(wrong_login)
    }
}
