//! The fence: one file for each submission, which its job and any client in doubt race to create.
//!
//! It holds a job's number, or `void`. A job that finds anything but its own number exits without running the
//! program; `script/records.sh` has that side.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use super::receipt::Receipts;
use crate::{
    Error, Result, Tag,
    files::{blocking, is_missing},
    shell::quote,
};

const VOID: &str = "void";

/// What a fence holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fence {
    /// There is no such file, or no folder to make it in.
    Open,
    /// The job with this number is the submission's.
    Job(u64),
    /// No job of the submission may run.
    Void,
    /// The file is there and says nothing, as when it is just being written.
    Blank,
}

impl Fence {
    fn parse(text: &str) -> Self {
        match text.strip_suffix('\n') {
            Some(VOID) => Self::Void,
            line => line.and_then(|number| number.parse().ok()).map_or(Self::Blank, Self::Job),
        }
    }

    fn text(self) -> Option<String> {
        match self {
            Self::Job(number) => Some(number.to_string()),
            Self::Void => Some(VOID.to_owned()),
            Self::Open | Self::Blank => None,
        }
    }

    /// Puts this in the file unless there is one, and gives what it then holds. `Open` only reads. It blocks.
    pub(crate) fn offer(self, path: &Path) -> io::Result<Self> {
        if let Some(text) = self.text()
            && let Ok(mut file) = File::create_new(path)
        {
            file.write_all(format!("{text}\n").as_bytes())?;
            file.sync_data()?;
        }
        match fs::read(path) {
            Err(error) if is_missing(&error) || error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(Self::Open)
            }
            bytes => Ok(Self::parse(&String::from_utf8_lossy(&bytes?))),
        }
    }
}

impl Receipts {
    /// [`Fence::offer`] for each of these submissions, here or on the remote host.
    pub(crate) async fn offer_fences(&self, offers: &[(&Tag, Fence)]) -> Result<Vec<Fence>> {
        let offers: Vec<_> =
            offers.iter().map(|(tag, fence)| (self.job_paths(tag).fence(), *fence)).collect();
        if !self.files.is_remote() || offers.is_empty() {
            let fences =
                blocking(move || offers.iter().map(|(path, fence)| fence.offer(path.as_ref())).collect());
            return fences.await.map_err(|error| Error::io("read a submission's fence", &error));
        }
        let mut script = String::from(
            r#"set -C; offer() {
                [ -z "$2" ] || { echo "$2" >"$1"; } 2>/dev/null
                if [ ! -e "$1" ]; then echo open; elif read -r holder <"$1"; then echo "$holder"; else echo blank; fi
            }
            "#,
        );
        for (path, fence) in &offers {
            script.push_str(&format!("offer {} {}\n", quote(path), quote(&fence.text().unwrap_or_default())));
        }
        let reply = self.files.remote("exec bash -p", &[], script).await?.unwrap_or_default();
        let reply = String::from_utf8_lossy(&reply);
        let fence = |line| if line == "open\n" { Fence::Open } else { Fence::parse(line) };
        let fences: Vec<Fence> = reply.split_inclusive('\n').map(fence).collect();
        if fences.len() == offers.len() {
            Ok(fences)
        } else {
            Err(Error::protocol("the fences cannot be read", &reply))
        }
    }
}
