//! Reduces a writer's Avro schema to what decoding needs.
//!
//! Java's library, and so Confluent's registry, accepts schemas that the specification and the Rust
//! library refuse: a default of the wrong type, a hyphen in a namespace, letters outside ASCII. None
//! of that changes a value's bytes. So defaults, aliases and documentation are dropped, each named
//! type gets a generated name, and a type from a referenced schema is written out at its first use.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

const PRIMITIVES: [&str; 8] =
    ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
const NAMED_KINDS: [&str; 4] = ["record", "error", "enum", "fixed"];
/// A chain of references could otherwise nest types until the stack overflows.
const MAX_NESTING: usize = 64;

/// One schema that stands alone, and decodes the same bytes as `root` with its `references`.
pub(super) fn normalize(root: &Value, references: &[Value]) -> Result<Value, String> {
    let mut normalizer = Normalizer::default();
    for schema in [root].into_iter().chain(references) {
        normalizer.collect(schema, "");
    }
    normalizer.rewrite(root, "", 0)
}

/// A namespace, which may be empty, and a name in it.
type FullName<'s> = (&'s str, &'s str);

#[derive(Default)]
struct Normalizer<'s> {
    definitions: HashMap<FullName<'s>, &'s Map<String, Value>>,
    /// The generated name of each type that has been written out.
    written: HashMap<FullName<'s>, String>,
}

impl<'s> Normalizer<'s> {
    /// Notes the named types that `schema` defines. Of two with one name, the first counts.
    fn collect(&mut self, schema: &'s Value, namespace: &'s str) {
        match schema {
            Value::Array(parts) => parts.iter().for_each(|part| self.collect(part, namespace)),
            Value::Object(object) => {
                let name = defined_name(object, namespace);
                if let Some(name) = name {
                    self.definitions.entry(name).or_insert(object);
                }
                for part in ["type", "fields", "items", "values"].map(|key| object.get(key)) {
                    part.inspect(|part| self.collect(part, name.map_or(namespace, |name| name.0)));
                }
            }
            _ => {}
        }
    }

    fn rewrite(
        &mut self,
        schema: &'s Value,
        namespace: &'s str,
        depth: usize,
    ) -> Result<Value, String> {
        if depth > MAX_NESTING {
            return Err(format!("its types nest more than {MAX_NESTING} deep"));
        }
        let object = match schema {
            Value::String(name) if PRIMITIVES.contains(&name.as_str()) => return Ok(schema.clone()),
            Value::String(name) => return self.named(full_name(name, namespace), depth),
            Value::Array(variants) => {
                return variants.iter().map(|it| self.rewrite(it, namespace, depth + 1)).collect();
            }
            Value::Object(object) => object,
            _ => return Err(format!("{schema} is not a type")),
        };
        if let Some(name) = defined_name(object, namespace) {
            return self.named(name, depth);
        }
        let mut part = |key| self.rewrite(attribute(object, key)?, namespace, depth + 1);
        Ok(match attribute(object, "type")?.as_str() {
            Some("array") => json!({"type": "array", "items": part("items")?}),
            Some("map") => json!({"type": "map", "values": part("values")?}),
            // Java does not check that a `uuid` holds one, and it is stored as text anyway.
            Some("string") => json!("string"),
            Some(kind) if PRIMITIVES.contains(&kind) => with_logical_type(kind, object),
            _ => part("type")?,
        })
    }

    /// A named type's definition the first time, and its generated name after that.
    fn named(&mut self, name: FullName<'s>, depth: usize) -> Result<Value, String> {
        // Java looks for a name outside any namespace too.
        let found = [name, ("", name.1)]
            .into_iter()
            .find_map(|name| self.definitions.get(&name).map(|&definition| (name, definition)));
        let (name, definition) =
            found.ok_or_else(|| format!("the type {:?} is not defined", name.1))?;
        if let Some(generated) = self.written.get(&name) {
            return Ok(generated.as_str().into());
        }
        let generated = format!("T{}", self.written.len());
        self.written.insert(name, generated.clone());
        let mut schema = match attribute(definition, "type")?.as_str() {
            Some("enum") => json!({"type": "enum", "symbols": attribute(definition, "symbols")?}),
            Some("fixed") => {
                let mut fixed = with_logical_type("fixed", definition);
                fixed["size"] = attribute(definition, "size")?.clone();
                fixed
            }
            _ => json!({"type": "record", "fields": self.fields(definition, name.0, depth)?}),
        };
        schema["name"] = generated.into();
        Ok(schema)
    }

    fn fields(
        &mut self,
        record: &'s Map<String, Value>,
        namespace: &'s str,
        depth: usize,
    ) -> Result<Vec<Value>, String> {
        let fields = attribute(record, "fields")?.as_array();
        let rewrite = |field: &'s Value| {
            let schema = self.rewrite(&field["type"], namespace, depth + 1)?;
            Ok(json!({"name": field["name"], "type": schema}))
        };
        fields.ok_or("a record's fields are not an array")?.iter().map(rewrite).collect()
    }
}

/// The name of the type that `object` defines, if it is a record, an enum or a fixed.
fn defined_name<'s>(object: &'s Map<String, Value>, enclosing: &'s str) -> Option<FullName<'s>> {
    let text = |key| object.get(key).and_then(Value::as_str);
    text("type").filter(|kind| NAMED_KINDS.contains(kind))?;
    Some(full_name(text("name")?, text("namespace").unwrap_or(enclosing)))
}

fn full_name<'s>(name: &'s str, namespace: &'s str) -> FullName<'s> {
    name.rsplit_once('.').unwrap_or((namespace, name))
}

fn attribute<'s>(object: &'s Map<String, Value>, key: &str) -> Result<&'s Value, String> {
    object.get(key).ok_or_else(|| format!("a type lacks its {key:?}"))
}

fn with_logical_type(kind: &str, original: &Map<String, Value>) -> Value {
    let mut schema = json!({"type": kind});
    if original.get("logicalType").is_some_and(Value::is_string) {
        for key in ["logicalType", "precision", "scale"] {
            original.get(key).inspect(|&value| schema[key] = value.clone());
        }
    }
    schema
}
