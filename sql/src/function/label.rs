//! A function that only gives its argument another name. It is gone before a plan runs.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// What the name of each such function begins with.
pub const LABEL: &str = "cast to ";

pub fn label(name: &str) -> Option<Arc<ScalarUDF>> {
    let new = || Label { name: name.into(), signature: Signature::any(1, Volatility::Immutable) };
    name.starts_with(LABEL).then(|| Arc::new(ScalarUDF::new_from_impl(new())))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Label {
    name: String,
    signature: Signature,
}

impl ScalarUDFImpl for Label {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(given[0].clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(call.args.remove(0))
    }
}
