//! Updates and deletes readings: fills a worksheet, has the shards apply it, and does the same
//! again for the readings that someone else changed first.

use std::sync::Arc;

use bson::bson;
use sonde_cluster::data;
use sonde_cluster::{Collection, Corrections, Identity};
use sonde_model::{Expiry, ReadingsSpec};

use super::identity::Sought;
use super::run::{Rivalry, Run, next_batch};
use super::worksheet::Worksheet;
use crate::error::Result;
use crate::plan::Work;
use crate::run::Cursor;

impl Run {
    /// Edits what matches. Returns false if it lost its only reading, and must choose again.
    pub(super) async fn readings(
        &mut self,
        collection: &Collection,
        spec: &ReadingsSpec,
    ) -> Result<bool> {
        let expiry = Box::pin(self.edit_expired(collection, spec, Expiry::NONE)).await?;
        if !self.rewrite.edit.multi {
            return self.first_reading(collection, spec).await;
        }
        let mut worksheet = self.worksheet(spec, Sought::Matches).await?;
        // The query may have been planned by later watermarks, and so have left an hour out.
        Box::pin(self.edit_expired(collection, spec, expiry)).await?;
        while let (Some(page), rest) = self.next_page(worksheet).await? {
            worksheet = rest;
            let (mut lost, mut rivalry) = (self.apply(collection, page).await?, Rivalry::new());
            while !lost.is_empty() {
                rivalry.pause(&collection.name).await?;
                let again = self.worksheet(spec, Sought::Among(lost.into_iter().collect())).await?;
                lost = self.apply_all(collection, again).await?;
            }
        }
        Ok(true)
    }

    /// An ordinary query chooses the reading, since only that can sort, and the worksheet's then
    /// finds its exact time.
    async fn first_reading(
        &mut self,
        collection: &Collection,
        spec: &ReadingsSpec,
    ) -> Result<bool> {
        let first = next_batch(&mut self.open(None).await?).await?;
        let Some(first) = first.and_then(|mut batch| batch.pop_front()) else { return Ok(true) };
        let mut worksheet = self.worksheet(spec, Sought::Like(first)).await?;
        let returned = worksheet.returned.take();
        self.apply_all(collection, worksheet).await?;
        let is_done = self.edited.matched > 0;
        self.edited.document = returned.filter(|_| is_done);
        Ok(is_done)
    }

    /// Reads all that is sought, and counts the matches that need no write.
    async fn worksheet(&mut self, spec: &ReadingsSpec, sought: Sought) -> Result<Worksheet> {
        let (context, rewrite, sought) = (&self.context, &self.rewrite, Arc::new(sought));
        let stage = bson!({ "$match": sought.filter(&rewrite.edit.filter, spec) });
        let work = Work::Export(vec![stage], rewrite.variables.clone());
        let mut cursor = Cursor::open(context.target(context.collection.clone()), work).await?;
        let scratch = &context.router.host().scratch;
        let blank = || Worksheet::new(rewrite.clone(), spec.clone(), sought.clone(), scratch);
        let mut worksheet = blank();
        loop {
            match cursor.next_batch().await {
                Ok(Some(batch)) => {
                    let add = move || {
                        batch.into_iter().try_for_each(|old| worksheet.add(old)).map(|()| worksheet)
                    };
                    worksheet = context.threads.run(add).await??;
                }
                Ok(None) => break,
                Err(_) => worksheet = cursor.recover().await.map(|()| blank())?,
            }
        }
        let worksheet =
            context.threads.run(move || worksheet.close().map(|()| worksheet)).await??;
        let pending = if rewrite.edit.is_dry_run { 0 } else { worksheet.modified };
        self.edited.matched += worksheet.matched - pending;
        self.edited.modified += worksheet.modified - pending;
        Ok(worksheet)
    }

    async fn next_page(
        &self,
        mut worksheet: Worksheet,
    ) -> Result<(Option<Corrections>, Worksheet)> {
        self.context.threads.run(move || Ok((worksheet.next_page()?, worksheet))).await?
    }

    /// Returns the readings that were no longer as they were read.
    async fn apply(&mut self, collection: &Collection, page: Corrections) -> Result<Vec<Identity>> {
        let mut made = 0;
        let lost = data::correct_readings(&self.context.router, collection, page, &mut made).await;
        self.edited.matched += made;
        self.edited.modified += made;
        Ok(lost?)
    }

    async fn apply_all(
        &mut self,
        collection: &Collection,
        mut worksheet: Worksheet,
    ) -> Result<Vec<Identity>> {
        let mut lost = Vec::new();
        while let (Some(page), rest) = self.next_page(worksheet).await? {
            worksheet = rest;
            lost.extend(self.apply(collection, page).await?);
        }
        Ok(lost)
    }
}
