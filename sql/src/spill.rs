//! The files that DataFusion spills to. They have no names, so they go when the process does.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use sonde_cluster::Router;

const READ_BYTES: usize = 64 << 10;

/// The folder for temporary files of this router's node.
pub struct Scratch(pub Router);

impl TempFileFactory for Scratch {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        let host = self.0.host();
        if host.is_short_of_disk() {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        Ok(Arc::new(Spilled(Arc::new(tempfile::tempfile_in(&host.scratch)?))))
    }
}

struct Spilled(Arc<File>);

impl SpillFile for Spilled {
    fn size(&self) -> Option<u64> {
        self.0.metadata().ok().map(|it| it.len())
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let pieces = stream::try_unfold((self.0.clone(), 0), |(file, at)| async move {
            let mut piece = vec![0; READ_BYTES];
            let read = file.read_at(&mut piece, at)?;
            piece.truncate(read);
            Ok((read > 0).then(|| (piece.into(), (file, at + read as u64))))
        });
        Ok(pieces.boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(Self(self.0.clone())))
    }
}

impl Write for Spilled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for Spilled {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
