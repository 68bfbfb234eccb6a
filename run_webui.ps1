<#
.SYNOPSIS
Starts the web UI, with the Python of this checkout's .venv if it has one.

.EXAMPLE
./run_webui.ps1 -Port 8000

.NOTES
Further flags, such as --runs_dir, are passed on. With -Share the page only writes configs, unless
$env:TRL_EXT_WEBUI_PASSWORD is set.
#>
[CmdletBinding(PositionalBinding = $false)]
param(
    [ValidateRange(1, 65535)][int]$Port = 7860,
    [switch]$Share,
    [Parameter(ValueFromRemainingArguments = $true)][string[]]$Further = @()
)

$candidates = "$PSScriptRoot/.venv/Scripts/python.exe", "$PSScriptRoot/.venv/bin/python", 'python', 'python3'
$python = $candidates | Where-Object { Get-Command ([WildcardPattern]::Escape($_)) -ErrorAction SilentlyContinue } |
    Select-Object -First 1
if (-not $python) {
    Write-Error 'Python was not found. Install Python 3.11 or later, and then run: pip install ".[webui]"'
    exit 1
}

$flags = @('--port', $Port) + $Further
if ($Share) { $flags += '--share' }
& $python (Join-Path $PSScriptRoot 'webui.py') @flags
exit $LASTEXITCODE
