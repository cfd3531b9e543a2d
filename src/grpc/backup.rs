//! Streams a backup in the messages of `backup.proto`.

use std::time::Duration;

use sonde_cluster::{BackupFile, Contents, Piece};
use tonic::Status;

use super::{Outbox, send};
use crate::operations::{Error, Kind, Operations};
use crate::v1::backup_response::Part;
use crate::v1::{self, BackupResponse};

/// Until a backup ends, the nodes cannot delete the files that it has.
const READER_PATIENCE: Duration = Duration::from_secs(600);

pub async fn stream(operations: Operations, outbox: Outbox<BackupResponse>) -> Result<(), Status> {
    let mut backup = operations.backup().await?;
    let mut next = Some(Part::Contents(backup.contents.clone().into()));
    while let Some(part) = next {
        let sent = send(&outbox, BackupResponse { part: Some(part) });
        let stalled =
            |_| Kind::Deadline.error("the backup was not read for too long; take it again");
        tokio::time::timeout(READER_PATIENCE, sent).await.map_err(stalled)??;
        let piece = backup.next_piece().await.map_err(Error::from)?;
        next = piece
            .map(|Piece { path, data, crc32 }| Part::Piece(v1::BackupPiece { path, data, crc32 }));
    }
    Ok(())
}

impl From<Contents> for v1::BackupContents {
    fn from(Contents { format, cluster_id, taken_at, files }: Contents) -> Self {
        let file = |BackupFile { path, bytes }| v1::BackupFile { path, bytes };
        let files = files.into_iter().map(file).collect();
        Self { format, cluster_id, taken_millis: taken_at.timestamp_millis(), files }
    }
}

impl From<v1::BackupContents> for Contents {
    fn from(contents: v1::BackupContents) -> Self {
        let v1::BackupContents { format, cluster_id, taken_millis, files } = contents;
        let file = |v1::BackupFile { path, bytes }| BackupFile { path, bytes };
        let files = files.into_iter().map(file).collect();
        Self { format, cluster_id, taken_at: bson::DateTime::from_millis(taken_millis), files }
    }
}
