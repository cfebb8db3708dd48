//! A node's copy of the catalog. A definition returns only once every live node's copy holds it.

use std::sync::Arc;
use std::time::Duration;

use quire_model::catalog::Catalog;
use quire_model::{Result, error};
use quire_proto::{Coordinator, FollowCatalogRequest};
use tokio::sync::watch;

const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct CatalogCopy(watch::Receiver<Arc<Catalog>>);

impl CatalogCopy {
    /// Fetches the catalog, and follows it for as long as a clone of the copy lives.
    pub async fn follow(node: String, coordinator: Arc<dyn Coordinator>) -> Result<Self> {
        let next = async move |applied| {
            let reply = coordinator.follow_catalog(FollowCatalogRequest { node: node.clone(), applied }).await?;
            reply.catalog.map(|catalog| Catalog::new(&catalog).map(Arc::new)).transpose()
        };
        let first = next(None).await?.ok_or_else(|| error!(Unavailable, "the coordinator sent no catalog"))?;
        let (sender, receiver) = watch::channel(first);
        tokio::spawn(async move {
            loop {
                let applied = sender.borrow().version;
                let reply = tokio::select! { reply = next(Some(applied)) => reply, () = sender.closed() => return };
                match reply {
                    Ok(Some(catalog)) => drop(sender.send_replace(catalog)),
                    Ok(None) => {}
                    Err(cause) => {
                        tracing::warn!(%cause, "cannot follow the catalog");
                        tokio::time::sleep(RETRY_AFTER).await;
                    }
                }
            }
        });
        Ok(Self(receiver))
    }

    pub fn current(&self) -> Arc<Catalog> {
        self.0.borrow().clone()
    }

    /// Waits for a version that this clone has not waited for before.
    pub async fn changed(&mut self) -> Option<Arc<Catalog>> {
        self.0.changed().await.ok().map(|()| self.current())
    }
}
