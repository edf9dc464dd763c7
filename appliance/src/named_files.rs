//! The files that a user names on a command line, where `-` may stand for standard input or output.

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser};
use clap::{Arg, Command, Parser};

use crate::files::PRIVATE;

const DASH: &str = "-";
/// An argument takes `-` only if its help has these words, as in "or - for standard input".
const OFFER: &str = "- for standard";

/// Like [`Parser::parse`], but `-` is never taken for the name of a file or a folder.
pub fn parse_command_line<C: Parser>() -> C {
    C::from_arg_matches(&refusing_dashes(C::command()).get_matches()).unwrap_or_else(|error| error.exit())
}

fn refusing_dashes(command: Command) -> Command {
    let refuse_dash = |path: PathBuf| {
        let refusal = "this cannot be standard input or output; for something that is called -, write ./-";
        if path.as_os_str() == DASH { Err(refusal) } else { Ok(path) }
    };
    let guard = |arg: Arg| {
        let is_a_path = arg.get_value_parser().type_id() == ValueParser::path_buf().type_id();
        let takes_a_dash = arg.get_help().is_some_and(|help| help.to_string().contains(OFFER));
        if is_a_path && !takes_a_dash { arg.value_parser(PathBufValueParser::new().try_map(refuse_dash)) } else { arg }
    };
    command.mut_args(guard).mut_subcommands(refusing_dashes)
}

pub fn open_input(path: &Path) -> io::Result<Box<dyn Read>> {
    if path.as_os_str() == DASH { Ok(Box::new(io::stdin())) } else { Ok(Box::new(File::open(path)?)) }
}

/// What a message calls an input.
pub fn input_name(path: &Path) -> String {
    if path.as_os_str() == DASH { "standard input".to_owned() } else { path.display().to_string() }
}

/// What a message calls an output.
pub fn output_name(path: &Path) -> String {
    if is_standard_output(path) { "standard output".to_owned() } else { path.display().to_string() }
}

pub fn is_standard_output(path: &Path) -> bool {
    [DASH, "/dev/stdout", "/dev/fd/1"].iter().any(|name| path.as_os_str() == *name)
}

/// Fails if an archive that is written there would go to a terminal.
pub fn refuse_a_terminal(path: &Path) -> io::Result<()> {
    if is_standard_output(path) && io::stdout().is_terminal() {
        return Err(io::Error::other("an archive is not for a terminal: redirect the output, or name a file"));
    }
    Ok(())
}

/// Writes an archive that only its owner may read. A file is replaced whole or not at all, and a pipe or a device is
/// written to.
pub fn write_archive(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    refuse_a_terminal(path)?;
    if is_standard_output(path) {
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        // The shell has made the file that it redirects to, most often for everyone to read.
        if output.metadata()?.is_file() {
            output.set_permissions(Permissions::from_mode(PRIVATE.mode))?;
        }
        write(&mut output)
    } else if path.metadata().is_ok_and(|about| !about.is_file()) {
        write(&mut File::options().write(true).open(path)?)
    } else {
        let mut file = AtomicWriteFile::options().preserve_mode(false).mode(PRIVATE.mode).open(path)?;
        write(&mut file)?;
        file.commit()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileTypeExt;

    use clap::CommandFactory;

    use super::*;

    #[derive(Parser)]
    enum Cli {
        Copy {
            /// A file, or - for standard input
            from: PathBuf,
            /// A file
            #[arg(long)]
            to: Vec<PathBuf>,
            #[arg(long)]
            name: Option<String>,
        },
    }

    #[test]
    fn a_dash_is_a_path_only_where_the_help_offers_it() {
        let parse = |line: &str| refusing_dashes(Cli::command()).try_get_matches_from(line.split(' '));
        assert!(parse("program copy - --to ./- --name -").is_ok());
        let refusal = parse("program copy file --to other --to -").unwrap_err().to_string();
        assert!(refusal.contains("--to") && refusal.contains("write ./-"), "{refusal}");
    }

    #[test]
    fn an_archive_goes_through_a_pipe_and_does_not_replace_it() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        // Opened for writing too, so that this does not wait for a writer.
        let mut reader = File::options().read(true).write(true).open(&pipe).unwrap();
        write_archive(&pipe, |output| output.write_all(b"text")).unwrap();
        assert!(pipe.metadata().unwrap().file_type().is_fifo());
        let mut text = [0; 4];
        reader.read_exact(&mut text).unwrap();
        assert_eq!(&text, b"text");
    }
}
