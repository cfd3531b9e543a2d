//! `find`, `count` and `distinct` as pipelines.

use bson::{Bson, Document, bson, doc};
use sonde_query::Request;

use super::command::{Command, Fields, integer, namespace, unsupported};
use crate::error::{Code, Result, refuse};

/// An option, and also a `hint`, for the drivers that send no option that they do not know.
const IGNORE_EXPIRED: &str = "ignoreExpired";

/// Whether a command asks for an answer from the raw readings that remain.
pub fn ignores_expired(fields: Fields<'_>) -> Result<bool> {
    let is_hinted = fields.get("hint").and_then(Bson::as_str) == Some(IGNORE_EXPIRED);
    Ok(fields.is_set(IGNORE_EXPIRED)? || is_hinted)
}

pub fn find(command: Command<'_>) -> Result<Vec<Bson>> {
    let fields = command.fields;
    for option in ["tailable", "awaitData"] {
        fields.refuse(option, "query again from the last time that you saw")?;
    }
    for option in ["min", "max", "returnKey", "showRecordId"] {
        fields.refuse(option, "there are no indexes, so use the filter and the projection")?;
    }
    command.allow(&[
        "filter",
        "projection",
        "sort",
        "skip",
        "limit",
        "batchSize",
        "singleBatch",
        "let",
        "hint",
        IGNORE_EXPIRED,
        "allowDiskUse",
        "allowPartialResults",
        "noCursorTimeout",
        "oplogReplay",
        "tailable",
        "awaitData",
        "returnKey",
        "showRecordId",
    ])?;
    let mut stages = filter(fields, "filter")?;
    if let Some(sort) = fields.document("sort")?.filter(|sort| !sort.is_empty())
        && !is_natural(sort)?
    {
        stages.push(bson!({ "$sort": sort }));
    }
    stages.extend(page(fields.count("skip")?, fields.count("limit")?));
    stages.extend(project(fields.document("projection")?.cloned().unwrap_or_default())?);
    Ok(stages)
}

pub fn aggregate(command: Command<'_>) -> Result<Vec<Bson>> {
    command.allow(&[
        "pipeline",
        "cursor",
        "let",
        "hint",
        IGNORE_EXPIRED,
        "explain",
        "allowDiskUse",
        "bypassDocumentValidation",
    ])?;
    check_hint(command.fields)?;
    command.fields.required("pipeline", Fields::array).cloned()
}

/// The pipeline of `count`. It gives `{n}`, or no row if nothing matches.
pub fn count(command: Command<'_>) -> Result<Vec<Bson>> {
    command.allow(&["query", "skip", "limit", "hint", "fields", IGNORE_EXPIRED])?;
    let fields = command.fields;
    let mut stages = filter(command.fields, "query")?;
    stages.extend(page(fields.count("skip")?, fields.integer("limit")?.map(i64::saturating_abs)));
    stages.push(bson!({ "$count": "n" }));
    Ok(stages)
}

/// The pipeline of `distinct`, which gives each value as an `_id`. The first group has no `$unwind`
/// before it, so summaries can answer it.
pub fn distinct(command: Command<'_>) -> Result<Vec<Bson>> {
    command.allow(&["key", "query", "hint", IGNORE_EXPIRED])?;
    let key = command.fields.required("key", Fields::text)?;
    let mut names = key.split('.');
    let root = names.next().unwrap_or(key);
    if key.split('.').any(|name| name.is_empty() || name.starts_with('$')) {
        refuse!(Code::BadValue, "{key:?} is not a field path");
    } else if names.clone().any(|name| name.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err(unsupported("distinct on an array's position", "$group by $arrayElemAt"));
    }
    let mut stages = filter(command.fields, "query")?;
    stages.push(bson!({ "$match": {root: {"$exists": true}} }));
    stages.push(bson!({ "$group": {"_id": format!("${root}")} }));
    let mut path = "_id".to_owned();
    let unwind = |path: &str| bson!({ "$unwind": {"path": format!("${path}"), "preserveNullAndEmptyArrays": true} });
    for name in names {
        // A path does not lead through an array within an array.
        stages.extend([unwind(&path), bson!({ "$match": {&path: {"$not": {"$type": "array"}}} })]);
        path = format!("{path}.{name}");
    }
    stages.extend([
        unwind(&path),
        bson!({ "$match": {&path: {"$exists": true}} }),
        bson!({ "$group": {"_id": format!("${path}")} }),
        bson!({ "$sort": {"_id": 1} }),
    ]);
    Ok(stages)
}

/// Runs stages on the documents that an expression gives, in place of a collection's.
pub fn over(database: &str, documents: Bson, stages: Vec<Bson>) -> Result<Request> {
    let source = [
        bson!({ "$match": {"_id": {"$in": []}} }),
        bson!({ "$unionWith": {"pipeline": [{"$documents": documents}]} }),
    ];
    let nothing = namespace(&format!("{database}.system.nothing"))?;
    Ok(Request::new(nothing, source.into_iter().chain(stages).collect()))
}

pub fn literal(documents: Vec<Document>) -> Bson {
    bson!({ "$literal": documents })
}

pub fn filter(fields: Fields<'_>, field: &str) -> Result<Vec<Bson>> {
    check_hint(fields)?;
    let filter = fields.document(field)?.filter(|filter| !filter.is_empty());
    Ok(Vec::from_iter(filter.map(|filter| bson!({ "$match": filter }))))
}

/// Refuses a `$natural` hint that asks for an order. Any other hint only chooses a plan.
fn check_hint(fields: Fields<'_>) -> Result<()> {
    fields.get("hint").and_then(Bson::as_document).map(is_natural).transpose().map(drop)
}

fn is_natural(order: &Document) -> Result<bool> {
    match order.get("$natural").map(integer) {
        None => Ok(false),
        Some(Some(1)) if order.len() == 1 => Ok(true),
        Some(_) => Err(unsupported(&format!("the order {order}"), "sort by the time or by _id")),
    }
}

/// Zero is no skip, and no limit.
fn page(skip: Option<i64>, limit: Option<i64>) -> impl Iterator<Item = Bson> {
    let stage = |(name, count): (&str, Option<i64>)| {
        count.filter(|&count| count > 0).map(|count| bson!({ name: count }))
    };
    [("$skip", skip), ("$limit", limit)].into_iter().filter_map(stage)
}

/// A projection is a `$project`, but for `{field: {$slice: n}}` and `{$slice: [skip, n]}`, which
/// cut an array without deciding whether the other fields stay.
fn project(mut projection: Document) -> Result<Vec<Bson>> {
    let mut cuts = Document::new();
    for (field, value) in &projection {
        let Some(operand) = value.as_document().and_then(|call| call.get("$slice")) else {
            continue;
        };
        let bounds = operand.as_array().map_or(std::slice::from_ref(operand), Vec::as_slice);
        if bounds.iter().any(|bound| integer(bound).is_none()) {
            continue;
        } else if field.contains('.') {
            return Err(unsupported("$slice on a dotted path", "use it in a pipeline's $set"));
        }
        let array = Bson::from(format!("${field}"));
        let operands = [std::slice::from_ref(&array), bounds].concat();
        let slice = doc! { "$slice": operands };
        cuts.insert(field, doc! { "$cond": [{"$isArray": [&array]}, slice, &array] });
    }
    let is_off = |value: &Bson| value.as_bool() == Some(false) || integer(value) == Some(0);
    let others = || projection.iter().filter(|(field, _)| !cuts.contains_key(field));
    let includes = others().any(|(_, value)| !is_off(value))
        && others().all(|(field, value)| field == "_id" || !is_off(value));
    for field in cuts.keys() {
        if includes {
            projection.insert(field, 1)
        } else {
            projection.remove(field)
        };
    }
    let stages = [("$project", projection), ("$set", cuts)].into_iter();
    Ok(stages.filter(|it| !it.1.is_empty()).map(|(name, it)| bson!({ name: it })).collect())
}
