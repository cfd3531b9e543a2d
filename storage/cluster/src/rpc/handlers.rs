//! The methods that a node serves, by name.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use parking_lot::RwLock;

use super::{Method, Responses};
use crate::error::{Error, Result};
use crate::record;

#[derive(Default)]
pub(crate) struct Handlers(RwLock<BTreeMap<&'static str, Arc<dyn EncodedHandler>>>);

struct Handler<M: Method>(Box<dyn Fn(M) -> Responses<M::Response> + Send + Sync>);

trait EncodedHandler: Any + Send + Sync {
    fn call(&self, body: &[u8]) -> Result<Responses<Bytes>>;
}

impl<M: Method> EncodedHandler for Handler<M> {
    fn call(&self, body: &[u8]) -> Result<Responses<Bytes>> {
        Ok(self.0(record::unwrap(body)?).map(|response| record::wrap(&response?)).boxed())
    }
}

impl Handlers {
    pub fn add<M: Method>(
        &self,
        handle: impl Fn(M) -> Responses<M::Response> + Send + Sync + 'static,
    ) {
        self.0.write().insert(M::NAME, Arc::new(Handler(Box::new(handle))));
    }

    /// Drops the handlers, and whatever of the node they hold.
    pub fn clear(&self) {
        self.0.write().clear();
    }

    pub fn call<M: Method>(&self, request: M) -> Result<Responses<M::Response>> {
        let handler: Arc<dyn Any> = self.find(M::NAME)?;
        let clash = || Error::storage(format!("two methods are named {:?}", M::NAME));
        // BSON refuses some types, such as a map with numbers for keys. So one node's tests find that.
        debug_assert!(record::wrap(&request).is_ok(), "{} cannot be sent", M::NAME);
        let check = |response: &M::Response| {
            debug_assert!(record::wrap(response).is_ok(), "{} cannot be answered", M::NAME);
        };
        let responses = handler.downcast_ref::<Handler<M>>().ok_or_else(clash)?.0(request);
        Ok(responses.inspect_ok(check).boxed())
    }

    pub fn call_encoded(&self, method: &str, body: &[u8]) -> Result<Responses<Bytes>> {
        self.find(method)?.call(body)
    }

    fn find(&self, method: &str) -> Result<Arc<dyn EncodedHandler>> {
        self.0.read().get(method).cloned().ok_or_else(|| {
            Error::Unavailable(format!(
                "the node does not serve the call {method:?}; it is stopping, or needs an upgrade"
            ))
        })
    }
}
