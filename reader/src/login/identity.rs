//! Who a connection is, and for as long as what holds.

use std::sync::Arc;

use quire_model::access::Access;
use quire_model::catalog::Catalog;
use quire_model::principals::Principal;
use quire_model::{Error, Result, error};

pub(crate) struct Identity {
    pub name: Arc<str>,
    /// `None` for a user that only a token knows.
    id: Option<u64>,
    generation: u64,
    claimed_roles: Vec<String>,
    /// In seconds since 1970.
    expires: Option<u64>,
}

/// The one answer to every login that fails, or no longer holds.
pub(crate) fn wrong_login() -> Error {
    error!(
        WrongLogin,
        "the login is wrong, or has ended; check the user name and the password or token, and connect again"
    )
}

impl Identity {
    pub fn of_user(catalog: &Catalog, name: &str, expires: Option<u64>) -> Result<Self> {
        catalog.principals.user(name).ok_or_else(wrong_login)?;
        Self::vouched_for(catalog, name, Vec::new(), expires)
    }

    /// The user need not be defined.
    pub fn vouched_for(
        catalog: &Catalog,
        name: &str,
        claimed_roles: Vec<String>,
        expires: Option<u64>,
    ) -> Result<Self> {
        let user = catalog.principals.user(name);
        let (id, generation) = (user.map(|user| user.id), user.map_or(0, |user| user.stored.generation));
        let identity = Self { name: name.into(), id, generation, claimed_roles, expires };
        identity.check(catalog).map(|()| identity)
    }

    /// Refuses once the proof has expired, or the user has been dropped or disabled, even if it is back by now.
    pub fn check(&self, catalog: &Catalog) -> Result<()> {
        let stands = match catalog.principals.find(&self.name) {
            None => self.id.is_none(),
            Some(user) => {
                let is_same = self.id.is_none_or(|id| id == user.id) && user.stored.generation == self.generation;
                is_same && !user.stored.is_role && !user.stored.disabled
            }
        };
        let has_expired = self.expires.is_some_and(|expires| expires <= jsonwebtoken::get_current_timestamp());
        if stands && !has_expired { Ok(()) } else { Err(wrong_login()) }
    }

    pub fn access(&self, catalog: &Catalog) -> Access {
        let undefined = || Arc::new(Principal { id: 0, name: self.name.to_string(), stored: Principal::plain(false) });
        let user = catalog.principals.user(&self.name).cloned().unwrap_or_else(undefined);
        Access::new(&catalog.principals, user, &self.claimed_roles)
    }
}
