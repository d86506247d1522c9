//! `hazelctl manual`: man pages and shell completions, for packages.

use std::fs;
use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use hazel_service::Failure;

/// Writes them where they belong under a directory such as `/usr/local/share`.
pub(crate) fn write(mut command: Command, share: &Path) -> Result<(), Failure> {
    let program = command.get_name().to_owned();
    let mut write_all = || {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command.clone(), pages)?;
        for (shell, dir, file) in [
            (Shell::Bash, "bash-completion/completions", program.clone()),
            (Shell::Fish, "fish/vendor_completions.d", format!("{program}.fish")),
            (Shell::Zsh, "zsh/site-functions", format!("_{program}")),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &program, &mut script);
            fs::create_dir_all(share.join(dir))?;
            fs::write(share.join(dir).join(file), script)?;
        }
        std::io::Result::Ok(())
    };
    write_all().map_err(|error| Failure::new(error).context(format!("cannot write the manual in {share:?}")))
}
