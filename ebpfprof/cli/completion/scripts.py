"""The scripts know no option, so those that users have saved stay right in later releases.

Each passes the words up to the cursor, and gets lines: `files`, `folders`, `command` or `words`.
After the last come the candidates, each with its description behind a space.
"""

ASKING = "--for-words"

_BASH = """\
_ebpfprof() {
    local cur=${COMP_WORDS[COMP_CWORD]} lines word i
    [[ $cur == = ]] && cur=
    mapfile -t lines < <(
        "${1/#\\~/$HOME}" completion --for-words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null
    )
    COMPREPLY=()
    case ${lines[0]-} in
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
    words) for word in "${lines[@]:1}"; do COMPREPLY+=("${word%% *}"); done ;;
    command)
        for ((i = 1; i < COMP_CWORD; i++)); do [[ ${COMP_WORDS[i]} == -- ]] && break; done
        if declare -F _command_offset >/dev/null; then
            _command_offset $((i + 1))
        elif ((i + 1 == COMP_CWORD)) && [[ $cur != */* ]]; then
            mapfile -t COMPREPLY < <(compgen -c -- "$cur")
        else
            compopt -o default
        fi
        ;;
    esac
}
complete -F _ebpfprof ebpfprof
"""

_ZSH = """\
#compdef ebpfprof
_ebpfprof() {
    local -a lines described
    local line program=${(Q)words[1]}
    lines=("${(@f)$("${program/#\\~/$HOME}" completion --for-words \\
        "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
    [[ $lines[1] == command ]] || compset -P '--[^=]#='
    case $lines[1] in
    files) _files ;;
    folders) _files -/ ;;
    words)
        for line in "${(@)lines[2,-1]}"; do
            described+=("${${line%% *}//:/\\\\:}${${line#* }:+:${line#* }}")
        done
        _describe ebpfprof described
        ;;
    command)
        local skipped=${words[(i)--]}
        shift $skipped words
        (( CURRENT -= skipped ))
        _normal
        ;;
    esac
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _ebpfprof "$@"
else
    compdef _ebpfprof ebpfprof
fi
"""

_FISH = """\
function __ebpfprof_complete
    set -l words (commandline -opc)
    set -l token (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -l lines ($program completion --for-words $words[2..] "$token" 2>/dev/null)
    set -l option (string match -r -- '^--[^=]*=' "$token"; or echo)
    set -l value (string replace -r -- '^--[^=]*=' '' "$token")
    switch "$lines[1]"
        case files
            printf '%s\\n' "$option"(__fish_complete_path "$value")
        case folders
            printf '%s\\n' "$option"(__fish_complete_directories "$value")
        case words
            for line in $lines[2..]
                echo "$option"(string replace -- ' ' \\t $line)
            end
        case command
            set -l rest $words[(math (contains -i -- -- $words) + 1)..]
            set rest (string escape -- $rest) "$token"
            complete --do-complete="$rest"
    end
end
complete -c ebpfprof -e
complete -c ebpfprof -f -a '(__ebpfprof_complete)'
"""

SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}
